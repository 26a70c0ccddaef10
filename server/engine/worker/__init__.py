"""The entry points, IPC connection and threads of an engine process."""
