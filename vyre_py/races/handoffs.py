"""Conflicting accesses that only a release and an acquire put in order.

Such an order may be luck: a wait for 63 arrivals can happen to see all 64. To find out, the launch runs again
with the thread of the earlier access held back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from random import Random
from typing import Generic, NamedTuple, TypeVar

Site = TypeVar("Site", bound=Hashable)
_KEPT = 256


class Handoff(NamedTuple, Generic[Site]):
    """The earlier access, and the workgroup of the later one."""

    site: Site
    workgroup: int
    local: int
    receiver: int


class Handoffs(Generic[Site]):
    """For each pair of sites, keeps some of the threads. Those near their receiver come first."""

    def __init__(self) -> None:
        self._by_sites: defaultdict[tuple[Site, Site], set[Handoff[Site]]] = defaultdict(set)

    def add(self, handoff: Handoff[Site], later: Site) -> None:
        kept = self._by_sites[handoff.site, later]
        kept.add(handoff)
        if len(kept) > 4 * _KEPT:
            kept.intersection_update(_nearest_first(kept)[:_KEPT])

    def samples(self) -> list[list[Handoff[Site]]]:
        """For each pair of sites: the nearest, and then the rest in a fixed random order."""
        samples = []
        for kept in self._by_sites.values():
            nearest, *others = _nearest_first(kept)
            Random(0).shuffle(others)
            samples.append([nearest, *others])
        return samples


def _nearest_first(handoffs: set[Handoff[Site]]) -> list[Handoff[Site]]:
    return sorted(handoffs, key=lambda one: (abs(one.receiver - one.workgroup), *one[1:]))
