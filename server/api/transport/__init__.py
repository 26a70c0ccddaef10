"""The API-independent HTTP layer: authentication, bodies, streams, errors and connections."""
