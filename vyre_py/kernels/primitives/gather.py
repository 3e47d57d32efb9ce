"""Copies a view of any rank and strides into C order."""

from typing import Any

import vyre_py as vy

THREADS = 256


@vy.function
def _element(x: Any, k: Any) -> Any:
    if x.ndim == 1:
        return x[k]
    row = x[0].size
    return _element(x[k // row], k % row)


@vy.kernel(workgroup=THREADS)
def gather(x: vy.In[Any], y: vy.Out[Any]) -> None:
    y[vy.global_id.x] = _element(x, vy.global_id.x)
