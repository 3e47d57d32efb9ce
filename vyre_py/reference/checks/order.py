"""Happens-before for a kernel, with the threads and lines that a message names."""

from __future__ import annotations

from vyre_py.races.happens_before import HappensBefore
from vyre_py.reference.kernel.code import AccessSite, Code
from vyre_py.reference.kernel.faults import Act
from vyre_py.reference.kernel.threads import Geometry


class Order(HappensBefore[AccessSite]):
    def __init__(self, code: Code, geometry: Geometry) -> None:
        super().__init__(
            geometry.workgroup_size,
            geometry.subgroup_size,
            has_releases=(code.acquires and code.releases) or code.uses_warpgroups,
            has_acquire_fence=code.has_acquire_fence,
        )
        self._geometry = geometry

    def act(self, stamp: int) -> Act:
        return Act.at(self.site(stamp), self._geometry.global_id(*self.thread(stamp)))

    def act_now(self, site: AccessSite, thread: int) -> Act:
        return Act.at(site, self._geometry.global_id(*self.thread(int(self._identities[thread]))))
