"""The names that a kernel in Python is written with: `vy.f32`, `vy.In`, `vy.global_id`, `vy.fma`."""

from vyre_py.pyfront.builtins import NAMES as _NAMES

globals().update(_NAMES)
