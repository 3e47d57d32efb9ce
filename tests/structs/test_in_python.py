"""Structs in `@vy.kernel`."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest

import vyre_py as vy

Body = np.dtype([("pos", "f4", 3), ("mass", "f4"), ("type", "u1"), ("count", "u8")], align=True)


class Pair(NamedTuple):
    low: vy.f32
    high: vy.f32 = 9.0


@dataclasses.dataclass
class Settings:
    limits: Pair
    shift: vy.f32x3


def bodies(dtype=Body):
    made = np.zeros(4, dtype)
    made["pos"], made["mass"] = np.arange(12).reshape(4, 3), [1, 2, 3, 4]
    return made


@vy.function
def heavier(a, b):
    return a if a.mass > b.mass else b


@vy.function
def bounds(v) -> Pair:
    return Pair(high=v + 1, low=v - 1)


@vy.kernel(workgroup=4)
def everything(s: Settings, x: vy.In, y: vy.Out, totals: vy.InOut):
    i = vy.local_id.x
    tile = vy.shared(x.dtype, 4)
    tile[i] = x[i]
    vy.barrier()
    own = heavier(tile[i], tile[3 - i]).copy()
    own.pos *= 2.0
    own.pos += s.shift * own.mass
    own.pos[-1] = x["pos"][i, 0] + x.mass[i] + x[i]["mass"]
    own.count = i - 1 + 1
    y[i] = own
    y[i].type = 7
    y.mass[i] = (
        min(max(bounds(own.mass).high, s.limits.low), Pair(0.0).high) + sum(x[i].pos) + own.pos @ s.shift
    )
    vy.atomic_add(totals.mass, 0, own.mass)
    for k in range(3):
        vy.atomic_add(totals[1].pos, k, x[i].pos[k])


@pytest.mark.parametrize("device", ["reference", "sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fields_calls_and_arrays(device):
    x, y, totals = bodies(), np.zeros(4, Body), np.zeros(2, Body)
    everything(Settings(Pair(4.5), (1, 0, 0)), x, y, totals, grid=1, device=device)
    assert y["pos"].tolist() == [[22, 20, 2], [15, 14, 7], [15, 14, 12], [22, 20, 17]]
    assert y["mass"].tolist() == [5 + 3 + 22, 4.5 + 12 + 15, 4.5 + 21 + 15, 5 + 30 + 22]
    assert (y["type"].tolist(), y["count"].tolist()) == ([7] * 4, [0, 1, 2, 3])
    assert (totals["mass"][0], totals["pos"][1].tolist()) == (14, [18, 22, 26])
    program = everything.specialize(None, x, y, totals).program
    assert vy.parse(str(program)) == program


def test_one_kernel_serves_each_layout_and_a_named_one_is_checked():
    @vy.kernel(workgroup=(2, 2))
    def double(x: vy.InOut):
        x[vy.global_id.y, vy.global_id.x].mass *= 2

    @vy.kernel(workgroup=4)
    def reset(x: vy.InOut[Body], y: vy.In):
        x[vy.global_id.x] = Body(y[0].pos, 0.5, type=1, count=vy.global_id.x) if y[0].mass > 0 else y[0]

    packed = np.dtype([("type", "u1"), ("pos", "f4", 3), ("mass", "f8")])
    for x in (bodies(), bodies(packed)):
        double(x.reshape(2, 2).T, device="sim")
        assert x["mass"].tolist() == [2, 4, 6, 8]
    reset(x := bodies(), bodies(), device="reference")
    assert (x["mass"].tolist(), x["count"].tolist()) == ([0.5] * 4, [0, 1, 2, 3])
    with pytest.raises(vy.LaunchError, match="field `pos` is at byte 0, but the array's is at byte 1"):
        reset(bodies(packed), bodies(), device="reference")


def test_structs_of_a_library(tmp_path):
    (path := tmp_path / "spans.vyre").write_text(
        "struct Span { low: f32; high: f32; }"
        "fn wider(s: Span) -> Span { return Span(s.low - 1, s.high + 1); }"
    )
    spans = vy.library(path)

    @vy.kernel(workgroup=1)
    def widen(x: vy.InOut):
        x[0] = spans.wider(x[0])
        x[0].low += spans.Span(1.0, 5.0).high

    widen(x := np.ones(1, spans.Span.dtype), grid=1, device="reference")
    assert x.tolist() == [(5, 2)]


def writes_to_a_view(x: vy.InOut):
    p = x[0]
    p.mass = 1


def writes_to_an_item(x: vy.InOut):
    for p in x:
        p.pos[0] += 1


def misspells(x: vy.InOut):
    x[0].mas = 1


def omits_a_field(x: vy.InOut):
    x[0] = Body(x[0].pos, mass=1)


def changes_type(x: vy.InOut):
    v = x[0].mass
    v = x[0]
    x[1] = v


def uses_a_whole_field(x: vy.InOut):
    x[0].mass = x.mass + 1


@pytest.mark.parametrize(
    ("function", "dtype", "message"),
    [
        (writes_to_a_view, Body, "would also change what `p` was taken from"),
        (writes_to_an_item, Body, "would also change what `p` was taken from"),
        (misspells, Body, "(?s)has no field `mas`.*did you mean `mass`"),
        (omits_a_field, Body, r"(?s)not the fields of .*Body\(pos, mass, type, count\)"),
        (changes_type, Body, "`v` is f32, and cannot become Record"),
        (uses_a_whole_field, Body, r"index it first: x\[i\].mass"),
        (misspells, [("name", "U4")], "its field `name` is <U4"),
        (misspells, [("m", "f4", (3, 3))], "its field `m` is"),
        (misspells, [("in", "f4")], "cannot be named `in`"),
        (misspells, Body[["pos", "type"]], "neither packed nor laid out as by align=True"),
    ],
)
def test_refusals(function, dtype, message):
    with pytest.raises(vy.ValidationError, match=message):
        vy.kernel(workgroup=1)(function)(np.zeros(2, dtype), grid=1, device="reference")
