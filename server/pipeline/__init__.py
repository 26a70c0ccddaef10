"""Input and output processing for one request, independent of the API that received it."""
