import errno
import os
import subprocess
import sys

import pytest
from runtime.libraries import floats
from runtime.programs import INCREMENT, POSITIVE, SAXPY

from vyre_py import runtime
from vyre_py.errors import KernelFault, ValidationError
from vyre_py.front.parser import parse
from vyre_py.ir.config import DispatchConfig
from vyre_py.ir.nodes import Program
from vyre_py.runtime.compiling import cache, versions

KEY = cache.make_key("one")


def entries():
    return runtime.cache_info().entries


def test_parts_of_a_key_do_not_run_together():
    assert cache.make_key("ab", "c") != cache.make_key("a", "bc")


def test_all_that_decides_the_ptx_is_in_the_key(monkeypatch):
    program = parse(INCREMENT)
    variants = [
        {},
        {"sm": 90},
        {"sm": "sm_90a"},
        {"subgroup_size": 16},
        {"config": DispatchConfig(bounds="trap")},
        {"config": DispatchConfig(ulp_budget=4)},
        {"config": DispatchConfig(constants={"T": "i32"})},
    ]
    first = [runtime.compile_to_ptx(program, **variant) for variant in variants]
    assert [runtime.compile_to_ptx(parse(INCREMENT), **variant) for variant in variants] == first
    assert entries() == len(variants)
    for module, name in [(versions, "llvm_fingerprint"), (versions, "compiler_fingerprint")]:
        monkeypatch.setattr(module, name, lambda: "another")
        runtime.compile_to_ptx(program)
    monkeypatch.setattr(cache, "__version__", "another")
    runtime.compile_to_ptx(program)
    assert entries() == len(variants) + 3


def test_equal_programs_on_other_lines_report_their_own():
    for blank_lines in (0, 5):
        program = Program(parse("\n" * blank_lines + POSITIVE).items)
        with pytest.raises(KernelFault) as caught:
            runtime.load_ptx(runtime.compile_to_ptx(program), "sim")["positive"](floats(-1))
        assert caught.value.line == 3 + blank_lines


def test_a_hit_in_a_new_process_needs_neither_parser_nor_llvm(tmp_path):
    path = tmp_path / "k.vyre"
    path.write_text(SAXPY, "utf-16")
    ptx = runtime.compile_to_ptx(path)
    script = """
import sys
from vyre_py import runtime
print(runtime.compile_to_ptx(sys.argv[1]), "llvmlite" in sys.modules, "lark" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == f"{ptx} False False\n"
    path.write_text(INCREMENT)
    assert "increment" in runtime.compile_to_ptx(path)


def test_failures_are_not_cached():
    with pytest.raises(ValidationError):
        runtime.compile_to_ptx(parse(SAXPY.replace("fma", "fam")))
    assert entries() == 0


def test_every_kind_of_damage_is_a_miss_and_is_deleted(cache_folder):
    cache.store(cache.make_key("two"), b"payload")
    (other,) = cache_folder.iterdir()
    misplaced = other.read_bytes()
    other.unlink()
    cache.store(KEY, b"payload")
    (entry,) = cache_folder.iterdir()
    good = entry.read_bytes()
    cut = [good[:size] for size in range(len(good))]
    flipped = [good[:k] + bytes([good[k] ^ 1]) + good[k + 1 :] for k in range(len(good))]
    for damaged in (*cut, *flipped, good + b"\0", misplaced):
        entry.write_bytes(damaged)
        assert cache.fetch(KEY) is None and not entry.exists()


def test_a_damaged_entry_is_rebuilt(cache_folder):
    ptx = runtime.compile_to_ptx(parse(SAXPY))
    (entry,) = cache_folder.iterdir()
    good = entry.read_bytes()
    entry.write_bytes(good[:-9])
    assert runtime.compile_to_ptx(parse(SAXPY)) == ptx and entry.read_bytes() == good


@pytest.mark.parametrize("setting", ["0", "off", "OFF", "false"])
def test_the_cache_can_be_turned_off(monkeypatch, tmp_path, setting):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VYRE_CACHE", setting)
    cache.store(KEY, b"x")
    assert cache.fetch(KEY) is None and runtime.cache_info().folder is None
    assert os.listdir(tmp_path) == ["tmp"]


@pytest.mark.parametrize(("function", "code"), [("open", errno.EROFS), ("replace", errno.ENOSPC)])
def test_a_read_only_or_full_disk_only_costs_time(monkeypatch, cache_folder, function, code):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    with monkeypatch.context() as patch:
        patch.setattr(os, function, refuse)
        assert ".entry saxpy" in runtime.compile_to_ptx(parse(SAXPY))
    assert not list(cache_folder.iterdir())


def test_a_file_in_the_folders_place_only_costs_time(cache_folder):
    cache_folder.write_text("mine")
    assert ".entry saxpy" in runtime.compile_to_ptx(parse(SAXPY))
    assert runtime.clear_cache() == 0 and cache_folder.read_text() == "mine"


@pytest.fixture
def default_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("VYRE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    return tmp_path / "xdg" / "vyre-py"


@pytest.mark.parametrize("setting", ["1", "on", "True", " "])
def test_turning_the_cache_on_names_no_folder(default_folder, monkeypatch, setting):
    monkeypatch.setenv("VYRE_CACHE", setting)
    assert runtime.cache_info().folder == default_folder


def test_where_the_cache_lives(default_folder, monkeypatch, tmp_path):
    assert runtime.cache_info().folder == default_folder
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert runtime.cache_info().folder.parent.parent in (tmp_path, tmp_path / "Library")
    monkeypatch.setenv("HOME", str(tmp_path / "missing"))
    folder = runtime.cache_info().folder
    assert folder.parent == tmp_path / "tmp" and folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_a_folder_that_others_may_write_is_used_only_by_name(default_folder, monkeypatch, mode):
    cache.store(KEY, b"code")
    default_folder.chmod(mode)
    assert cache.fetch(KEY) is None
    monkeypatch.setenv("VYRE_CACHE", str(default_folder))
    assert cache.fetch(KEY) == b"code"


def test_what_another_user_owns_or_may_change_is_not_loaded(default_folder, monkeypatch):
    cache.store(KEY, b"code")
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert cache.fetch(KEY) is None and runtime.cache_info().folder is None
    assert cache.fetch(KEY) == b"code"
    next(default_folder.iterdir()).chmod(0o666)
    assert cache.fetch(KEY) is None


def test_the_oldest_use_is_evicted_first(monkeypatch, cache_folder):
    monkeypatch.setenv("VYRE_CACHE_SIZE", "10K")
    keys = [cache.make_key(number) for number in range(12)]
    for age, key in enumerate(keys):
        cache.store(key, bytes(1000))
        os.utime(next(cache_folder.glob(f"{key}*")), (age, age))
        assert cache.fetch(keys[0]) and runtime.cache_info().bytes <= 10240
    kept = [number for number, key in enumerate(keys) if cache.fetch(key)]
    assert len(kept) >= 7 and kept == [0, *range(13 - len(kept), 12)]


def test_clear_removes_only_its_own_files(cache_folder):
    cache.store(KEY, b"x")
    others = {cache_folder / name for name in ("notes.txt", "k.ptx", "a.vyre-entry", f"{KEY}.cubin")}
    for path in (*others, cache_folder / f"{KEY}.vyre-{'0' * 16}.partial"):
        path.touch()
    assert runtime.clear_cache() == 1
    assert set(cache_folder.iterdir()) == others


def test_sixteen_processes_fill_one_empty_folder(cache_folder):
    script = """
import multiprocessing
from vyre_py.ir.nodes import Program
from vyre_py.runtime.compiling import cache

def fill(start):
    start.wait()
    for number in list(range(8)) * 5:
        key, payload = cache.make_key(number), bytes([number]) * 50_000
        cache.store(key, payload)
        assert cache.fetch(key) == payload

context = multiprocessing.get_context("fork")
start = context.Barrier(16)
workers = [context.Process(target=fill, args=[start]) for _ in range(16)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
print([worker.exitcode for worker in workers])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{[0] * 16}\n"
    assert len(list(cache_folder.iterdir())) == entries() == 8
