"""The version of this compiler."""

__version__ = "0.2.0"
