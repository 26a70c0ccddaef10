"""Measures step latency and runtime parameters, and caches the results on disk."""
