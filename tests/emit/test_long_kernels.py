"""What keeps LLVM's time in line with a kernel. `benchmarks/compile_scaling.py` measures it."""

import logging
import os
import re
import signal
import sys
import threading

import pytest

import vyre_py as vy


def ptx_of(body, **options):
    text = f"kernel k(n: u32, c: u32, x: in f32[], y: inout u32[]) workgroup(32) {{ {body} }}"
    return vy.program_to_ptx(vy.parse(text), vy.DispatchConfig(**options))


def test_strength_reduction_is_off():
    """It would make additions of all the products but the first."""
    assert ptx_of("unroll for j in 0..20 { y[j] = (c + u32(j)) * n; }").count("mul.lo.s32") >= 19


def test_reassociation_is_off():
    """It would make the second sum from the first."""
    ptx = ptx_of("let a = y[9]; y[0] = a + c; y[1] = (a + n) + c;")
    assert ptx.count("add.s32") == 3


@pytest.mark.parametrize("bounds", ["zero", "trap"])
def test_sums_sink_past_a_few_branches_only(bounds):
    def sinks(loads):
        body = f"var v = 1.0; unroll for j in 0..{loads} {{ v += x[u32(j) * c + n]; }} y[0] = u32(v);"
        before_third_sum = ptx_of(body, bounds=bounds).split("add.rn.f32")[:3]
        return "".join(before_third_sum).count("bra") >= loads

    assert [sinks(loads) for loads in (20, 400, 20)] == [True, False, True]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a signal")
def test_ctrl_c_does_not_wait_for_llvm(caplog):
    caught, waited = threading.Event(), []

    def interrupt(record):
        if record.getMessage().startswith("llvm passes") and not caught.is_set():
            os.kill(os.getpid(), signal.SIGINT)
            waited.append(caught.wait(60))
        return True

    caplog.handler.addFilter(interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with caplog.at_level(logging.INFO, "vyre_py"), pytest.raises(KeyboardInterrupt):
            ptx_of("var v = n; unroll for j in 0..2000 { v = v * v + c; } y[0] = v;")
        caught.set()
        assert re.search(r"st\.global", ptx_of("y[0] = n;"))
    finally:
        signal.signal(signal.SIGINT, previous)
        caplog.handler.removeFilter(interrupt)
    assert waited == [True]
