"""Token generation in a child process. The API process reaches it through `client`."""
