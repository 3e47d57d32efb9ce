"""The standard library: what is written in vyre."""
