"""The race detector by itself, fed with events whose sites are plain strings."""

import numpy as np
import pytest

from vyre_py.races.handoffs import Handoff, Handoffs
from vyre_py.races.happens_before import HappensBefore, Semantics
from vyre_py.races.shadow import Shadow, racing_kinds

WORKGROUP = 256
ELEMENT = np.array([0])


class RaceError(Exception):
    pass


class Stream:
    """Two workgroups, one element of data and one flag."""

    def __init__(self):
        self.order = HappensBefore(WORKGROUP, 32, has_releases=True, has_acquire_fence=False)
        self.order.start_batch(np.array([5, 9]))
        self.data = Shadow(self.order, 1, None, racing_kinds({"read", "write"}), False, self.fault)
        self.flag = Shadow(self.order, 1, None, [], True, self.fault)

    def fault(self, conflict):
        return RaceError(*[(self.order.site(stamp), *self.order.thread(stamp)) for stamp in conflict[1:]])

    def store(self, thread):
        self.data.write("st", np.array([thread]), ELEMENT, np.ones(1), np.zeros(1))

    def load(self, thread):
        self.data.read("ld", np.array([thread]), ELEMENT)

    def atomic(self, thread, *, acquires=False, releases=False):
        semantics = Semantics(acquires, releases, is_store=False)
        self.flag.atomic(("atom", "atom"), semantics, np.array([thread]), ELEMENT, np.array([True]))


@pytest.mark.parametrize("size", [32, 64, 128, WORKGROUP])
def test_a_barrier_orders_its_own_group_alone(size):
    stream = Stream()
    stream.store(0)
    stream.order.barrier(size, np.arange(2 * WORKGROUP))
    stream.load(size - 1)
    with pytest.raises(RaceError) as caught:
        stream.load(size)
    assert caught.value.args == (("st", 5, 0), ("ld", 9, 0) if size == WORKGROUP else ("ld", 5, size))


def test_an_acquire_of_a_release_is_a_handoff():
    stream = Stream()
    stream.order.handoffs = handoffs = Handoffs()
    stream.store(3)
    stream.atomic(3, releases=True)
    stream.atomic(300, acquires=True)
    stream.atomic(301)
    stream.load(300)
    assert handoffs.samples() == [[Handoff("st", workgroup=5, local=3, receiver=9)]]
    with pytest.raises(RaceError):
        stream.load(301)
