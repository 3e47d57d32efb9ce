"""Puts an always-true predicate on unconditional backward branches.

The JIT of CUDA 13.0 is reported to drop iterations of such loops on sm_121.
"""

from __future__ import annotations

from vyre_py.ptx.body import Body, Edits, rewrite
from vyre_py.ptx.flow import branch_targets


def guard_backward_branches(ptx: str) -> str:
    """PTX of the same meaning and line numbers."""
    name = "%vyre_guard"
    while name in ptx:
        name += "_"
    # A grid is never empty. A comparison of two constants would be folded before the JIT's loop passes.
    guard = (
        f".reg .pred {name}_p; .reg .u32 {name}_r; mov.u32 {name}_r, %nctaid.x; "
        f"setp.ne.u32 {name}_p, {name}_r, 0; @{name}_p"
    )

    def guard_branches(body: Body) -> Edits:
        for index, labels in branch_targets(body).items():
            branch = body.statements[index]
            if branch.name == "bra" and not branch.guard and any(label < index for label in labels):
                yield index, f"{{ {guard} {branch.text} }}"

    return rewrite(ptx, [guard_branches])
