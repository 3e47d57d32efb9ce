"""Translates annotated Python functions to a `Program`, keeping Python's meaning."""
