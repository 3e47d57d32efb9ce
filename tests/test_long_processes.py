"""What a server needs: forks while other threads compile, and no memory lost by compiling."""

import ctypes
import gc
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vyre_py as vy

FORKS = """
import os, signal, sys, threading, time
import vyre_py as vy

def work(constant):
    text = f"kernel k(y: out u32[]) workgroup(32) {{ y[global_id.x] = {constant}; }}"
    vy.program_to_ptx(vy.parse(text))
    assert "k" in vy.compile(vy.parse(text), device="sim")

def keep_working():
    while not done.is_set():
        work(1)

done = threading.Event()
threads = [threading.Thread(target=keep_working) for _ in range(2)]
for thread in threads:
    thread.start()
for attempt in range(12):  # The first comes while the compiler is being imported.
    time.sleep(0.03)
    if not (child := os.fork()):
        signal.alarm(30)
        work(2)
        os._exit(0 if sys.getrecursionlimit() == 1000 else 1)
    if status := os.waitpid(child, 0)[1]:
        break
done.set()
print(status)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_child_forked_while_other_threads_compile_can_compile(monkeypatch):
    monkeypatch.setenv("VYRE_CACHE", "off")
    assert subprocess.check_output([sys.executable, "-c", FORKS], text=True, timeout=200) == "0\n"


def test_every_lock_is_one_that_forks_wait_for():
    plain = re.compile(r"threading\.(R?Lock|Condition)|functools(\.| import .*)cached_property")
    found = [path.name for path in Path(vy.__file__).parent.rglob("*.py") if plain.search(path.read_text())]
    assert found == ["forks.py"], "use vyre_py.forks.Lock and vyre_py.forks.cached_property"


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("others", ctypes.c_size_t * 7),
        ("bytes_in_use", ctypes.c_size_t),
        ("rest", ctypes.c_size_t * 2),
    )


@pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc"
)
@pytest.mark.parametrize(
    ("body", "most"),
    [("y[global_id.x] = 1;", 2000), ("for i in 0..len(y) { y[i] = 1; }", 2500)],
    ids=["too small for LLVM's passes", "with them"],
)
def test_compiling_keeps_only_what_llvmlite_cannot_free(body, most):
    program = vy.parse(f"kernel k(y: out u32[]) workgroup(32) {{ {body} }}")
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo

    def in_use_after(compilations):
        for _ in range(compilations):
            vy.program_to_ptx(program)
        gc.collect()
        return mallinfo().bytes_in_use

    gc.freeze()  # Or each collection would walk all that other tests have imported.
    totals = [in_use_after(40) for _ in range(4)]
    gc.unfreeze()
    assert min(after - before for before, after in itertools.pairwise(totals)) < 40 * most
