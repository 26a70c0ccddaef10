"""The API process's side of an engine: request routing and process supervision."""
