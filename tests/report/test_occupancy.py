import pytest

from vyre_py.gate.occupancy import occupancy, shared_bytes_that_fit
from vyre_py.gate.targets import find_target
from vyre_py.ir.registers import registers_that_fit


# The workgroups are those of cudaOccMaxActiveBlocksPerMultiprocessor, in CUDA 13's cuda_occupancy.h.
@pytest.mark.parametrize(
    ("sm", "threads", "registers", "shared", "workgroups", "limit"),
    [
        (90, 256, 32, 0, 8, "threads"),
        (90, 256, 33, 0, 6, "registers"),
        (90, 96, 40, 0, 16, "registers"),
        (90, 32, 16, 0, 32, "workgroups"),
        (90, 64, 136, 0, 6, "registers"),
        (90, 33, 80, 0, 12, "registers"),
        (90, 128, 32, 45568, 5, "shared"),
        (90, 128, 32, 45569, 4, "shared"),
        (80, 256, 32, 41000, 3, "shared"),
        (86, 1024, 32, 0, 1, "threads"),
        (86, 64, 24, 0, 16, "workgroups"),
        (75, 64, 32, 4097, 15, "shared"),
        (89, 128, 255, 0, 2, "registers"),
        (107, 32, 16, 0, 16, "workgroups"),
        (107, 256, 32, 0, 4, "threads"),
        (120, 256, 48, 20000, 4, "shared"),
    ],
)
def test_resident_workgroups(sm, threads, registers, shared, workgroups, limit):
    found = occupancy(find_target(sm), threads, registers, shared)
    assert found.workgroups == workgroups and limit in found.limited_by


@pytest.mark.parametrize("threads", [33, 96, 256])
@pytest.mark.parametrize("wanted", [3, 5, 7])
def test_advised_amounts_are_the_most_that_fit(threads, wanted):
    target = find_target(90)
    registers, shared = registers_that_fit(threads, wanted), shared_bytes_that_fit(target, wanted)
    assert occupancy(target, threads, registers, shared).workgroups >= wanted
    assert occupancy(target, threads, registers + 1, shared).workgroups < wanted
    assert occupancy(target, threads, registers, shared + 1).workgroups < wanted
