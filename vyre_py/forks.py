"""Makes `fork` wait for threads that hold a lock, which in the child nobody would release.

That goes for the locks inside LLVM, NVIDIA's libraries and Python's imports as much as for vyre's own.
"""

from __future__ import annotations

import functools
import logging  # noqa: F401  It locks itself for a fork. Imported first, it does so after the wait below.
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

_GIVE_WAY_SECONDS = 2.0
"""How long new work lets a waiting fork go first. Not for ever: the work under way may be waiting for it."""

_T = TypeVar("_T")


class _Threads:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.depths: Counter[int] = Counter()
        self.waiting_forks = 0

    def enter(self) -> None:
        thread = threading.get_ident()
        with self.changed:
            if self.waiting_forks and not self.depths[thread]:
                self.changed.wait_for(lambda: not self.waiting_forks, _GIVE_WAY_SECONDS)
            self.depths[thread] += 1

    def leave(self) -> None:
        thread = threading.get_ident()
        with self.changed:
            self.depths[thread] -= 1
            if not self.depths[thread]:
                del self.depths[thread]
                self.changed.notify_all()

    def before_fork(self) -> None:
        self.changed.acquire()
        self.waiting_forks += 1
        self.changed.wait_for(lambda: self.depths.keys() <= {threading.get_ident()})

    def after_in_parent(self) -> None:
        self.waiting_forks -= 1
        self.changed.notify_all()
        self.changed.release()

    def after_in_child(self) -> None:
        self.changed, self.waiting_forks = threading.Condition(), 0


_threads = _Threads()
if sys.platform != "win32":
    os.register_at_fork(
        before=_threads.before_fork,
        after_in_parent=_threads.after_in_parent,
        after_in_child=_threads.after_in_child,
    )


@contextmanager
def delaying_forks() -> Iterator[None]:
    """A block, or a decorated function, for whose end a fork in another thread waits."""
    _threads.enter()
    try:
        yield
    finally:
        _threads.leave()


class Lock:
    """A re-entrant lock that no other thread holds when the process forks."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        _threads.enter()
        try:
            self._lock.acquire()
        except BaseException:
            _threads.leave()
            raise

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        _threads.leave()


class cached_property(functools.cached_property[_T]):
    """As in Python 3.12. That of 3.11 computes under one lock for all instances."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        super().__init__(compute)
        self.lock = nullcontext()
