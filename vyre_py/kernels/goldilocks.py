"""The Goldilocks field and its cubic extension, which a program gets with `import std.goldilocks;`."""

from importlib.resources import files

P = 2**64 - 2**32 + 1
SOURCE = "\n" + files("vyre_py.std").joinpath("goldilocks.vyre").read_text("utf-8")
"""The same as text, to append to a program's."""

__all__ = ["SOURCE", "P"]
