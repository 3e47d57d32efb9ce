"""Floating-point arithmetic on bits. It shares nothing with the reference's."""
