"""Converts a Transformers checkpoint to GGUF with numpy, without PyTorch."""
