"""The Goldilocks field and its cubic extension, for any kernel: `vy.parse(text + goldilocks.SOURCE)`."""

from importlib.resources import files

P = 2**64 - 2**32 + 1
SOURCE = "\n" + files("vyre_py.std").joinpath("goldilocks.vyre").read_text("utf-8")

__all__ = ["SOURCE", "P"]
