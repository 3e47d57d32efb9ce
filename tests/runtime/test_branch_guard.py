import numpy as np
import pytest

from vyre_py import runtime
from vyre_py.ptx.branch_guard import guard_backward_branches

LOOPS = """
.version 8.0
.target sm_80
.address_size 64
.global .u32 table[2] = {3, 4};
.visible .entry triangle(.param .u64 out, .param .u32 count)
{
    .reg .pred %p; .reg .u32 %n, %sum; .reg .u64 %a;
    ld.param.u64 %a, [out];
    ld.param.u32 %n, [count];
    mov.u32 %sum, 0;
again:
    setp.eq.u32 %p, %n, 0;
    @%p bra done;
    add.u32 %sum, %sum, %n;  // bra again;
    sub.u32 %n, %n, 1; /* }
    bra again; */
    { bra again; again: }
    bra.uni /* back */ again;
done:
    st.global.u32 [%a], %sum;
    setp.ne.u32 %p, %n, 0;
    @!%p /* taken */ bra end;
    @%p
    bra again;
end:
    ret;
}
.visible .entry forward()
{
    bra again;
again:
    ret;
}
"""


def test_only_the_unconditional_backward_branch_changes():
    before, after = LOOPS.split("\n"), guard_backward_branches(LOOPS).split("\n")
    ((old, new),) = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
    assert old == "    bra.uni /* back */ again;"
    assert new.endswith("@%vyre_guard_p bra.uni /* back */ again; }")
    assert guard_backward_branches("\n".join(after)) == "\n".join(after)


def test_the_guard_keeps_the_meaning(ptx_device):
    module, total = runtime.load_ptx(LOOPS, ptx_device, guard_branches=True), np.zeros(1, np.uint32)
    module["triangle"](total, 100, grid=1, block=1)
    assert "vyre_guard" in module.ptx and total.tolist() == [5050]


def test_guarded_ptx_assembles_for_sm_121():
    assert list(runtime.assemble(guard_backward_branches(LOOPS), 121).kernels) == ["triangle", "forward"]


@pytest.mark.parametrize(
    ("sm", "version", "setting", "guarded"),
    [
        (121, 13000, "", True),
        (120, 13000, "", True),
        (121, 13010, "", False),
        (90, 13000, "", False),
        (121, 13000, "0", False),
        (90, 13010, "1", True),
    ],
)
def test_when_the_guard_applies(gpu, monkeypatch, sm, version, setting, guarded):
    gpu.sm, gpu.version = sm, version
    monkeypatch.setenv("VYRE_GUARD_BRANCHES", setting)
    modules = [runtime.load_ptx(LOOPS, "cuda"), runtime.load_ptx(LOOPS, "cuda", guard_branches=not guarded)]
    assert ["vyre_guard" in ptx for _, ptx, _ in gpu.modules.values()] == [guarded, not guarded]
    assert runtime.cache_info().entries == len(modules)
