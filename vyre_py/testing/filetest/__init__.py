"""File tests: a `.vyre` program whose comments hold its launches and what they must give.

    #: run saxpy grid=1 subgroup=16|32 bounds=trap -D T=f32|bf16
    #:   a = 2
    #:   x = 1 0x40000000 nan
    #:   y = 0*3 -> 2 4 nan
    #:   prints "x = 1.0"
    #:   fault assert on="assert(a" thread=3,0,0 text="a is too large"

The options are `grid`, `sm`, `subgroup`, `bounds`, `ulp_budget` and `-D NAME=VALUE`; `|` separates
alternatives, and every combination is run. `only=reference,sim` keeps a launch to those devices.

A value is decimal, `true`, `false`, `inf`, `nan`, or bits in hex; `v*n` repeats one, and `a..b` counts.
What a buffer must hold afterwards follows `->`, where `_` is any value and any NaN matches any other.
Without `->` it must be unchanged, and without `=` it starts as 0xa5 bytes. A name given again continues.
After a fault no buffer is compared; `on` is a piece of the line at fault. Prints may come in any order.

The values of an N-d array are listed in C order, and `#:   array a shape=2,3 strides=3,1|-1,2 offset=1` lays
them out: strides count elements, and `offset` those from an aligned address to the lowest. The launch is made
for each alternative, with those of all its arrays in step, and must write nothing between the elements.

`#! code` after a line of the program says that the gate refuses that line. It does so with the default
options, or with those of each `#: refuse OPTIONS` line. The gate must find exactly what is marked.
"""

from vyre_py.testing.filetest.launches import Launch
from vyre_py.testing.filetest.reading import load, read
from vyre_py.testing.filetest.writing import record, write

__all__ = ["Launch", "load", "read", "record", "write"]
