"""Sums, prefix sums and sorts of whole arrays. `docs/primitives.md` has the contract.

The array is NumPy's or a device's, of any shape and strides. The bits of a result depend on its
elements alone. With `device="auto"` the work is done where the array is.
"""

from __future__ import annotations

from typing import Any

from vyre_py import LaunchError
from vyre_py.kernels.primitives import launch
from vyre_py.kernels.primitives.job import Job
from vyre_py.runtime import untraced


@untraced
def sum(x: Any, out: Any = None, *, device: str = "auto", stream: object = None) -> Any:
    """The pairwise sum of all the elements, as an array with no axes. Integers are added in 64 bits."""
    with Job(x, out, device, stream) as job:
        return launch.sum(job, job.result((), _sum_types(job.x.type)))


@untraced
def cumsum(x: Any, out: Any = None, *, device: str = "auto", stream: object = None) -> Any:
    """The inclusive prefix sums of all the elements, in C order. Integers are added in 64 bits."""
    with Job(x, out, device, stream) as job:
        return launch.cumsum(job, job.result((job.x.size,), _sum_types(job.x.type)))


@untraced
def sort(x: Any, out: Any = None, *, device: str = "auto", stream: object = None) -> Any:
    """All the elements in ascending order, with -0.0 before 0.0 and NaNs last. `out` may be `x`."""
    with Job(x, out, device, stream) as job:
        if job.x.type == "bool":
            raise LaunchError("`x` holds bool, which `sort` does not take", "convert it to uint8")
        return launch.sort(job, job.result((job.x.size,), [job.x.type], may_be_x=True))


def _sum_types(type: str) -> list[str]:
    """Those that a result may have, the default first."""
    if type in ("f16", "bf16"):
        return [type, "f32"]
    return [type] if type in ("f32", "f64", "u64") else ["i64", "u64", "i32", "u32"]
