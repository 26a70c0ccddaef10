"""Parsing and grammar code that several call syntaxes share."""
