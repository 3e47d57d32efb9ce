"""Kernels that are ready to use, written in vyre."""

from vyre_py.kernels.primitives import cumsum, sort, sum

__all__ = ["cumsum", "sort", "sum"]
