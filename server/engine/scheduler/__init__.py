"""Selects the tokens of each step. Nothing here calls llama.cpp or reads a clock."""
