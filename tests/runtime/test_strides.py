"""The geometry of views, against a list of every byte that they reach."""

import itertools
import random

from vyre_py.runtime.arrays.strides import geometry, overlap, overlaps_itself


def random_view(choose):
    rank, itemsize = choose.randint(1, 3), choose.choice([1, 2, 4])
    shape = tuple(choose.choice([0, 1, 2, 2, 3, 3, 4]) for _ in range(rank))
    strides = tuple(choose.randint(-14, 14) for _ in range(rank))
    indices = itertools.product(*map(range, shape))
    starts = [sum(i * step for i, step in zip(index, strides, strict=True)) for index in indices]
    return geometry(shape, strides, itemsize), [start + k for start in starts for k in range(itemsize)]


def test_spans_and_overlaps_are_exact():
    choose, seen = random.Random(0), set()
    for _ in range(1500):
        (a, a_bytes), (b, b_bytes), distance = random_view(choose), random_view(choose), choose.randint(-9, 9)
        assert (a.start, a.end) == (min(a_bytes, default=0), max(a_bytes, default=-1) + 1)
        verdicts = overlaps_itself(a), overlap(a, b, distance)
        shared = set(a_bytes) & {byte + distance for byte in b_bytes}
        assert verdicts == (len(set(a_bytes)) < len(a_bytes), bool(shared))
        seen.add(verdicts)
    assert len(seen) == 4
