"""Worker processes that never import the caller's script, and are replaced when they hang or die.

`multiprocessing` either forks, which CUDA and threads do not survive, or runs `__main__` again, which a
script without a guard and a notebook do not. These are fresh interpreters that speak pickle over pipes.
"""

from __future__ import annotations

import os
import pickle
import select
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, NamedTuple

_START = "import sys; sys.path[:] = sys.argv[1:]; from vyre_py.workers import serve; serve()"
_LOG_BYTES = 2000


def usable_cores() -> int:
    if not sys.executable or getattr(sys, "frozen", False):
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def serve() -> None:
    """A worker's whole life: it ends when its pipes close, and so with its parent."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    with suppress(EOFError, BrokenPipeError):
        while True:
            function, args, keywords = pickle.load(sys.stdin.buffer)
            reply: tuple[Any, Exception | None]
            try:
                reply = function(*args, **keywords), None
            except Exception as error:
                error.add_note(f"In the worker:\n{traceback.format_exc()}")
                reply = None, error
            pickle.dump(reply, replies)
            replies.flush()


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

    def call(self, request: object, patience: float | None) -> tuple[Any, Exception | None]:
        """The result of a job, or its error."""
        assert self.process.stdin and self.process.stdout
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            if patience is not None and not select.select([self.process.stdout], [], [], patience)[0]:
                self.close()
                return None, TimeoutError(f"its worker process gave no answer in {patience:g} s")
            result, error = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.process.kill()
            status = self.process.wait()
            self._log.seek(0)
            log = self._log.read()[-_LOG_BYTES:].decode(errors="replace").strip()
            return None, ChildProcessError(f"its worker process ended with status {status}. {log}".strip())
        return result, error

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        for file in (self.process.stdin, self.process.stdout, self._log):
            with suppress(OSError):
                if file:
                    file.close()


class Workers(Executor):
    """Starts up to `count` processes as work arrives. `shutdown` ends them at once, busy or not.

    A job fails after `patience` seconds. A worker whose result or error `is_spoilt` gets no other job.
    """

    def __init__(
        self, count: int, patience: float | None = None, is_spoilt: Callable[[Any], bool] = lambda _: False
    ) -> None:
        self.count = count
        self._patience = patience
        self._is_spoilt = is_spoilt
        self._threads = ThreadPoolExecutor(count, "vyre-worker")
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
        worker = getattr(self._own, "worker", None)
        if worker is None or worker.process.returncode is not None:
            worker = self._own.worker = _Worker()
            self._workers.append(worker)
        if self._is_shut:  # Tested after joining the list, so that `shutdown` misses no busy worker.
            raise ChildProcessError("the workers have been shut down")
        result, error = worker.call(request, self._patience)
        if worker.process.returncode is not None or self._is_spoilt(error or result):
            worker.close()
        if error:
            raise error
        return result

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.process.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()


class Lost(NamedTuple):
    """Stands for the result of a job whose worker did not answer."""

    kind: str
    """Either "hang" or "crash"."""


def run_jobs(
    work: Callable[[Any], Any],
    jobs: deque[Any],
    count: int,
    patience: float,
    is_spoilt: Callable[[Any], bool],
) -> Iterator[tuple[Any, Any]]:
    """Yields each job with its result, or with `Lost` and the reason on the standard error.

    The caller may change `jobs` meanwhile.
    """
    running: dict[Future[Any], Any] = {}
    with Workers(count, patience, lambda found: isinstance(found, Exception) or is_spoilt(found)) as workers:
        while jobs or running:
            while jobs and len(running) < count:
                job = jobs.popleft()
                running[workers.submit(work, job)] = job
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                if error := future.exception():
                    traceback.print_exception(None, error, None)
                    yield running.pop(future), Lost("hang" if isinstance(error, TimeoutError) else "crash")
                else:
                    yield running.pop(future), future.result()
