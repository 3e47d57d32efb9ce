"""An executor of worker processes that never import the caller's script.

`multiprocessing` either forks, which CUDA and threads do not survive, or runs `__main__` again, which a
script without a guard and a notebook do not. These are fresh interpreters that speak pickle over pipes.
"""

from __future__ import annotations

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

_START = "import sys; sys.path[:] = sys.argv[1:]; from vyre_py.tune.workers import serve; serve()"
_LOG_BYTES = 2000


def usable_cores() -> int:
    if not sys.executable or getattr(sys, "frozen", False):
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def serve() -> None:
    """A worker's whole life: it ends when its pipes close, and so with its parent."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    gc.disable()  # Compiling makes millions of objects that live until it ends.
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, args, keywords = pickle.load(sys.stdin.buffer)
            reply: tuple[Any, Exception | None]
            try:
                reply = function(*args, **keywords), None
            except Exception as error:
                reply = None, error
            pickle.dump(reply, replies)
            replies.flush()
            gc.collect(0)


class _Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # A worker that is killed must leave no half-written cache entry, and needs no threads for NumPy.
            env={**os.environ, "VYRE_CACHE": "off", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        )

    def call(self, request: object) -> Any:
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            result, error = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.process.kill()
            status = self.process.wait()
            self._log.seek(0)
            log = self._log.read()[-_LOG_BYTES:].decode(errors="replace").strip()
            raise ChildProcessError(f"its worker process ended with status {status}. {log}".strip()) from None
        if error:
            raise error
        return result

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for file in (self.process.stdin, self.process.stdout, self._log):
            with suppress(OSError):
                if file:
                    file.close()


class Workers(Executor):
    """Starts up to `count` processes as work arrives. `shutdown` ends them at once, busy or not."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._threads = ThreadPoolExecutor(count, "vyre-tune")
        self._own = threading.local()
        self._workers: list[_Worker] = []
        self._prepared = 0
        self._is_shut = False

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return self._threads.submit(self._call, (fn, args, kwargs))

    def prepare(self, count: int, warm_up: Callable[[], object]) -> None:
        """Starts processes ahead of their work, until `count` or all have been prepared."""
        while self._prepared < min(count, self.count):
            self._prepared += 1
            self.submit(warm_up)

    def _call(self, request: object) -> Any:
        if not hasattr(self._own, "worker"):
            self._own.worker = _Worker()
            self._workers.append(self._own.worker)
        if self._is_shut:  # Tested after joining the list, so that `shutdown` misses no busy worker.
            raise ChildProcessError("the workers have been shut down")
        return self._own.worker.call(request)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.process.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()
