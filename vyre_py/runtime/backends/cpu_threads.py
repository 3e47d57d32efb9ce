"""The threads that help with launches on the host's cores.

They are daemons, unlike a `ThreadPoolExecutor`'s, for which Python would wait at exit until a launch ends.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from vyre_py.errors import DeviceError
from vyre_py.workers import usable_cores


def thread_count() -> int:
    setting = os.environ.get("VYRE_CPU_THREADS", "").strip()
    if setting and not (setting.isdecimal() and len(setting) < 10 and 1 <= int(setting) <= 4096):
        raise DeviceError(
            f"VYRE_CPU_THREADS is {setting[:40]!r}", "set it to a number from 1 to 4096, or unset it"
        )
    return int(setting) if setting else usable_cores()


class _Pool:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[None], Callable[[], None]]] = SimpleQueue()
        self._threads = 0

    def submit(self, job: Callable[[], None], threads: int) -> Future[None]:
        """Runs the job on one of at least so many threads, unless it is cancelled first."""
        while self._threads < threads:
            threading.Thread(target=self._serve, name="vyre-cpu", daemon=True).start()
            self._threads += 1
        outcome: Future[None] = Future()
        self._jobs.put((outcome, job))
        return outcome

    def _serve(self) -> None:
        while True:
            _run(*self._jobs.get())


def _run(outcome: Future[None], job: Callable[[], None]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            job()
        finally:
            outcome.set_result(None)


_pool = _Pool()
submit = _pool.submit
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_pool.forget)
