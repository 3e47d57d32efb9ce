"""What is particular to device "cpu". The file tests and the fuzzer hold it to the language's meaning."""

import ctypes
import multiprocessing
import platform
import signal
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import vyre_py as vy
from vyre_py.emit.host.pipeline import compile_for_host
from vyre_py.emit.llvm import Machine
from vyre_py.gate import check
from vyre_py.ir.types import value_type
from vyre_py.testing import filetest

ROOT = Path(__file__).parents[2]
on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86-64"
)

ENDLESS = """kernel k(y: inout u32[]) workgroup(64) {
    var v = y[0];
    while v != 1 { v += 2; }
    y[1] = v;
}"""
SQUARES = """kernel k(y: out u64[]) workgroup(32) {
    for j in 0..2u32 { y[global_id.x] = global_id.x * global_id.x; }
}"""


def load(text, config=None, **options):
    return vy.compile(vy.parse(text), config, "cpu", **options)["k"]


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setenv("VYRE_CPU_THREADS", "3")


@on_x86_linux
@pytest.mark.parametrize("features", ["-avx512f", "-avx512f,-fma,-f16c,-sse4.1"])
@pytest.mark.parametrize("name", ["edges/float_arithmetic", "edges/float_functions", "atomics"])
def test_the_bits_are_the_same_without_some_instructions(name, features, monkeypatch):
    monkeypatch.setenv("VYRE_CPU_FEATURES", features)
    filetest.load(ROOT / "tests/filetests" / f"{name}.vyre").run("cpu")


@pytest.mark.parametrize("name", ["edges/float_arithmetic", "atomics"])
def test_a_kernel_with_too_many_branches_to_optimise_has_the_same_bits(name, monkeypatch, caplog):
    monkeypatch.setenv("VYRE_CACHE", "0")
    monkeypatch.setattr("vyre_py.emit.host.pipeline.LARGE_KERNEL_BRANCHES", 0)
    filetest.load(ROOT / "tests/filetests" / f"{name}.vyre").run("cpu")
    assert "not optimised" in caplog.text


@on_x86_linux
def test_a_host_without_fma_calls_the_c_library():
    text = "kernel k(y: inout f32[]) workgroup(16) { let v = y[local_id.x]; y[local_id.x] = fma(v, v, v); }"
    codes = [
        compile_for_host(check(vy.parse(text)), Machine("x86_64-linux-gnu", cpu, "", 2), False).object_file
        for cpu in ("x86-64", "haswell")
    ]
    assert [b"fmaf" in code for code in codes] == [True, False]


@pytest.mark.parametrize("name", ["histogram", "scan", "hopper_gemm"])
def test_it_compiles_for_arm(name):
    descriptor = check(vy.load(ROOT / "examples" / f"{name}.vyre"), sm="sm_90a")
    code = compile_for_host(descriptor, Machine("aarch64-linux-gnu", "generic", "", 2), False).object_file
    assert struct.unpack_from("<4s14xH", code) == (b"\x7fELF", 183)


@contextmanager
def float_mode(bits):
    """Sets bits of MXCSR, which is the last word of glibc's `fenv_t`, and gives a way to read it."""
    libm, saved, changed = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    changed[:] = [*saved[:7], saved[7] | bits]
    libm.fesetenv(changed)
    try:
        yield lambda: libm.fegetenv(changed) or changed[7]
    finally:
        libm.fesetenv(saved)


FLUSH, ROUND_UP = 0x8040, 0x4000
every_device = pytest.mark.parametrize(
    "device", ["cpu", "reference", "sim", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@on_x86_linux
@pytest.mark.parametrize("mode", [FLUSH, ROUND_UP])
@every_device
def test_the_callers_floating_point_mode_changes_nothing(mode, device):
    text = "kernel k(y: inout f32[]) workgroup(32) { for j in 0..2u32 { y[global_id.x] /= 3.0; } }"
    kernel = vy.compile(vy.parse(text), device=device)["k"]
    y = np.tile(np.array([1e-38, 1e-40, 1, 7, 11, 13], np.float32), 1000)
    expected = y / np.float32(3) / np.float32(3)
    with float_mode(mode) as read:
        kernel(y, grid=200)
        assert read() & mode == mode
    assert y.tobytes() == expected.tobytes()


@on_x86_linux
@pytest.mark.parametrize(("type", "tiny"), [("f32", 1e-40), ("bf16", 1e-39), ("f16", 1e-7), ("f64", 1e-310)])
@every_device
def test_subnormal_constants_survive_a_process_that_flushes_them(type, tiny, device, monkeypatch):
    monkeypatch.setenv("VYRE_CACHE", "0")
    text = f"""const TABLE: {type}[2] = [{tiny}, -{tiny}];
    kernel k(a: {type}, y: out {type}[]) workgroup(1) {{
        y[0] = {tiny}; y[1] = TABLE[len(y) % 2]; y[2] = a; y[3] = bitcast({type}, u{type[-2:]}(1));
    }}"""
    dtype = value_type(type).dtype
    y, expected = np.zeros(4, dtype), np.full(4, tiny, dtype)
    expected.view(f"u{dtype.itemsize}")[3] = 1
    with float_mode(FLUSH):
        vy.compile(vy.parse(text), device=device)["k"](tiny, y, grid=1)
    assert y.tobytes() == expected.tobytes()


@contextmanager
def alarm(handler):
    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGALRM")
@pytest.mark.parametrize(
    ("text", "grid"),
    [
        (ENDLESS, 1),
        (ENDLESS, 100),
        ("kernel k(y: inout u32[]) workgroup(64) { y[0] = 0; }", (2**31 - 1, 65535)),
        ("kernel k(y: inout u32[]) workgroup(64) { while atomic_load(y, 0) == 0 {} }", 4),
    ],
    ids=["a loop", "on every thread", "a huge grid", "a spin"],
)
def test_a_signal_ends_a_launch_once_its_handler_raises(text, grid):
    kernel, calls = load(text, step_limit=2**63), []

    def handler(*_):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt

    with alarm(handler), pytest.raises(KeyboardInterrupt):
        kernel(np.zeros(2, np.uint32), grid=grid)
    y = np.ones(2, np.uint32)
    kernel(y, grid=1)
    assert y[1] == 1


def test_the_step_limit_counts_each_threads_iterations():
    kernel = load(
        """kernel k(n: u64, y: out u64[]) workgroup(64) {
            var total = 0u64;
            for j in 0..select(global_id.x == 70, n, 90) { total += j; }
            y[global_id.x] = total;
        }""",
        step_limit=100,
    )
    y = np.zeros(128, np.uint64)
    kernel(100, y, grid=2)
    assert y[70] == 4950
    with pytest.raises(vy.KernelFault, match="step limit of 100") as caught:
        kernel(102, y, grid=2)
    assert (caught.value.kind, caught.value.thread, caught.value.line) == ("step-limit", (70, 0, 0), 3)


def test_an_endless_loop_ends_without_a_step_limit(monkeypatch):
    monkeypatch.setattr("vyre_py.runtime.backends.cpu.DEFAULT_WORK_LIMIT", 1 << 26)
    with pytest.raises(vy.KernelFault, match="step_limit=") as caught:
        load(ENDLESS)(np.zeros(2, np.uint32), grid=1000)
    assert (caught.value.kind, caught.value.line) == ("step-limit", 3)


@pytest.mark.parametrize(
    ("threads", "body", "least"),
    [
        (16, "var a: u32[5000]; a[y[1]] = 1; y[2] = a[y[3]];", 5000),
        (16, "if y[1] == 0 { var a: u32[5000]; a[y[1]] = 1; y[2] = a[y[3]]; }", 5000),
        (1024, "if atomic_load(y, 1) != 0 { break; }", 1024),
    ],
    ids=["an array to clear", "in a branch", "others that wait"],
)
def test_a_slow_iteration_counts_as_much_work(threads, body, least, monkeypatch):
    """Or else Ctrl-C would take minutes, and the limit days."""
    monkeypatch.setattr("vyre_py.runtime.backends.cpu.DEFAULT_WORK_LIMIT", 1 << 24)
    kernel = load(f"""kernel k(y: inout u32[]) workgroup({threads}) {{
        if local_id.x == 0 {{ while y[0] < 1000000 {{ y[0] += 1; {body} }} }}
        barrier();
    }}""")
    y = np.zeros(4, np.uint32)
    with pytest.raises(vy.KernelFault, match="limit on work"):
        kernel(y, grid=1)
    assert 0 < y[0] < 3 * (1 << 24) // least


def test_a_branch_that_is_not_taken_counts_as_no_work(monkeypatch):
    monkeypatch.setattr("vyre_py.runtime.backends.cpu.DEFAULT_WORK_LIMIT", 1 << 24)
    kernel = load("""kernel k(y: inout u32[]) workgroup(1) {
        for i in 0..200000 { y[0] += 1; if y[1] != 0 { unroll for j in 0..200 { y[1] *= y[1]; } } }
    }""")
    y = np.zeros(2, np.uint32)
    kernel(y, grid=1)
    assert y[0] == 200_000


def test_a_wait_that_nothing_ends_is_a_deadlock():
    text = "kernel k() workgroup(128) { shared full: phase_barrier(129); arrive(full); wait(full, 1); }"
    with pytest.raises(vy.KernelFault, match="reference") as caught:
        load(text)(grid=5)
    assert caught.value.kind == "deadlock"


@pytest.mark.parametrize("access", ["y[at] = 1;", "y[0] = s[at];", "p[at] = 1;", "atomic_add(y, at, 1);"])
def test_unchecked_accesses_are_checked(access):
    text = f"""kernel k(far: u64, y: inout u32[]) workgroup(64) {{
        shared s: u32[4]; var p: u32[4];
        let at = select(local_id.x == 37, far, 0);
        {access}
    }}"""
    with pytest.raises(vy.KernelFault, match=f"index {2**40}, extent 4") as caught:
        load(text, vy.DispatchConfig(bounds="unchecked"))(2**40, np.zeros(4, np.uint32), grid=1)
    assert (caught.value.kind, caught.value.thread, caught.value.line) == ("bounds", (37, 0, 0), 4)


def test_an_inactive_lane_does_not_divide_by_zero():
    text = """kernel k(y: inout i32[]) workgroup(32) {
        let v = y[local_id.x];
        for j in 1i32..v { y[local_id.x] += i32.MIN / j % j; }
    }"""
    y = np.arange(-16, 16, dtype=np.int32)
    expected = [v - sum(2**31 // j % j for j in range(1, v)) for v in y.tolist()]
    load(text)(y, grid=1)
    assert y.tolist() == expected


def test_workgroups_on_other_threads_hand_over_in_order():
    text = """kernel k(turn: inout u32[], y: inout u32[]) workgroup(64) {
        var ticket = 0u32;
        if local_id.x == 0 { ticket = atomic_add(turn, 0, 1); }
        ticket = workgroup_broadcast(ticket);
        while atomic_load(turn, 1, acquire) != ticket {}
        y[local_id.x] = y[local_id.x] * 3 + ticket;
        barrier();
        if local_id.x == 0 { atomic_store(turn, 1, ticket + 1, release); }
    }"""
    y = np.zeros(64, np.uint32)
    load(text)(np.zeros(2, np.uint32), y, grid=20)
    assert {*y.tolist()} == {sum(ticket * 3 ** (19 - ticket) for ticket in range(20))}


def test_atomics_lose_nothing_between_threads_even_in_a_misaligned_array():
    text = "kernel k(y: inout f64[]) workgroup(64) { for j in 0..100u32 { atomic_add(y, 0, 0.5); } }"
    y = np.zeros(72, np.uint8)[61:69].view(np.float64)
    load(text)(y, grid=300)
    assert y[0] == 300 * 64 * 100 / 2


def squares(kernel):
    y = np.zeros(3200, np.uint64)
    kernel(y, grid=100)
    return y.tolist() == [k * k for k in range(3200)]


def test_several_threads_may_launch_one_kernel():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(squares, [load(SQUARES)] * 40))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_threads_of_its_own():
    kernel = load(SQUARES)
    assert squares(kernel)
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(7 * squares(kernel)))
    child.start()
    child.join(60)
    assert child.exitcode == 7


def test_it_launches_while_python_exits():
    script = f"""import atexit, numpy, vyre_py as vy
kernel, y = vy.compile(vy.parse({SQUARES!r}), device="cpu")["k"], numpy.zeros(3200, "u8")
kernel(y.copy(), grid=100)
atexit.register(lambda: kernel(y, grid=100) or print(y[-1]))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{3199**2}\n"


def test_python_exits_while_a_daemon_thread_is_in_a_launch():
    script = """import threading, time, numpy, vyre_py as vy
text = "kernel k(y: inout u32[]) workgroup(1) { y[workgroup_id.x] = 1; while atomic_load(y, 3) == 0 {} }"
kernel, y = vy.compile(vy.parse(text), device="cpu", step_limit=2**63)["k"], numpy.zeros(4, "u4")
threading.Thread(target=lambda: kernel(y, grid=3), daemon=True).start()
while y.sum() < 3:
    time.sleep(0.01)"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)


@on_x86_linux
def test_the_cache_keeps_machine_code_for_each_host(tmp_path, monkeypatch):
    monkeypatch.setenv("VYRE_CACHE", str(tmp_path))
    load(SQUARES)
    monkeypatch.setattr("vyre_py.emit.host.pipeline.compile_for_host", None)
    assert squares(load(SQUARES))
    monkeypatch.setenv("VYRE_CPU_FEATURES", "-fma")
    with pytest.raises(TypeError, match="not callable"):
        load(SQUARES)


def test_the_environment_can_choose_it(monkeypatch):
    monkeypatch.setenv("VYRE_DEVICE", "cpu")
    module = vy.compile(vy.parse(SQUARES))
    assert module.device == "cpu"
    assert vy.load_ptx(module.ptx).device == "sim:sm_90a"


@pytest.mark.parametrize("setting", ["0", "many", "-1", "9" * 50])
def test_a_bad_number_of_threads_is_refused(setting, monkeypatch):
    monkeypatch.setenv("VYRE_CPU_THREADS", setting)
    with pytest.raises(vy.DeviceError, match="VYRE_CPU_THREADS"):
        squares(load(SQUARES))


@pytest.mark.parametrize("setting", ["avx2", "-64bit", "-sse2", "+soft-float", "-fma,-nothing", "-"])
def test_features_that_would_abort_llvm_or_change_the_bits_are_refused(setting, monkeypatch):
    monkeypatch.setenv("VYRE_CPU_FEATURES", setting)
    with pytest.raises(vy.DeviceError, match="VYRE_CPU_FEATURES"):
        load(SQUARES)


def test_it_takes_no_ptx():
    with pytest.raises(vy.DeviceError, match='device="sim"'):
        vy.load_ptx(vy.program_to_ptx(vy.parse(SQUARES)), "cpu")


def test_a_misaligned_array_beside_an_aligned_one():
    program = vy.parse(
        "kernel k(x: in u32[], y: out u32[]) workgroup(4) { y[global_id.x] = x[global_id.x] + 1; }"
    )
    y = np.zeros(13, np.uint8)[1:].view(np.uint32)
    vy.compile(program, device="cpu")["k"](np.uint32([1, 2, 3]), y)
    assert y.tolist() == [2, 3, 4]
