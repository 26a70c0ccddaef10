"""The server: the HTTP APIs, the request pipeline, the engine and its models."""
