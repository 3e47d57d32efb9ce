"""Status records in GPU memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from vyre_py.errors import KernelFault
from vyre_py.forks import Lock
from vyre_py.ir.signature import Signature
from vyre_py.runtime.cuda import driver, memory
from vyre_py.runtime.launch import status_record


class Record:
    """One kernel's status record, which is clean unless a launch has had something to report."""

    def __init__(self, gpu: driver.Gpu, signature: Signature, spans: status_record.SiteSpans | None) -> None:
        self._gpu = gpu
        self._signature = signature
        self._spans = spans
        self._clean = status_record.fresh_header(signature)
        with gpu.housekeeping():
            self.address = int(driver.call("cuMemAlloc", status_record.record_bytes(signature)))
            self._reset()

    def _reset(self) -> None:
        memory.upload(self.address, self._clean, self._gpu.own_stream)
        driver.call("cuStreamSynchronize", self._gpu.own_stream)

    def _read(self, size: int) -> status_record.Bytes:
        data = np.empty(size, np.uint8)
        memory.download(data, self.address, self._gpu.own_stream)
        driver.call("cuStreamSynchronize", self._gpu.own_stream)
        return data

    def collect(self) -> KernelFault | None:
        """Delivers and clears the reports of launches that have finished."""
        with self._gpu.housekeeping():
            data = self._read(self._clean.size)
            if data.tobytes() == self._clean.tobytes():
                return None
            data = self._read(status_record.used_bytes(self._signature, data))
            self._reset()
        return status_record.deliver(self._signature, data, self._spans)


class Records:
    """A module's records: one for each launch that is waited for, and one a kernel for all the others."""

    def __init__(self, gpu: driver.Gpu, spans: status_record.SiteSpans | None) -> None:
        self._gpu = gpu
        self._spans = spans
        self._all: list[Record] = []
        self._idle: defaultdict[str, list[Record]] = defaultdict(list)
        self._standing: dict[str, Record] = {}
        self._lock = Lock()

    def _new(self, signature: Signature) -> Record:
        record = Record(self._gpu, signature, self._spans)
        self._all.append(record)
        return record

    @contextmanager
    def private(self, signature: Signature) -> Iterator[Record]:
        """A record for one launch, which the block must wait for and collect."""
        idle = self._idle[signature.name]
        try:
            record = idle.pop()
        except IndexError:
            record = self._new(signature)
        yield record
        idle.append(record)  # Not after an error, when a launch may still be writing to it.

    @contextmanager
    def standing(self, signature: Signature) -> Iterator[Record]:
        """The record that `collect_standing` reads. It never moves, since graphs hold its address."""
        with self._lock:
            if signature.name not in self._standing:
                self._standing[signature.name] = self._new(signature)
            yield self._standing[signature.name]

    def collect_standing(self, wait: Callable[[], None]) -> KernelFault | None:
        if not self._standing:
            return None
        # The lock keeps new launches from reporting between the reading of a record and its clearing.
        with self._lock:
            wait()
            faults = [record.collect() for record in self._standing.values()]
        return next(filter(None, faults), None)

    def free(self) -> None:
        self._standing.clear()
        while self._all:
            driver.call("cuMemFree", self._all.pop().address)
