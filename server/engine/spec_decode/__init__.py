"""Speculative decoding: proposes draft tokens and selects how many to verify."""
