"""Holds the simulator and the reference to results that a GPU gave. scripts/differential.py records them."""

from pathlib import Path

import numpy as np
import pytest

import vyre_py as vy
from vyre_py.testing.compare import first_difference
from vyre_py.testing.fuzzing import recording
from vyre_py.testing.fuzzing.differential import describe, on_reference
from vyre_py.testing.fuzzing.grids import SUBJECTS


@pytest.fixture(scope="module")
def recorded():
    made_on, modules = recording.load(Path(__file__).parents[1] / "data" / "recorded.json.xz")
    assert made_on.startswith("NVIDIA")
    return modules


def differences(launch, actual):
    return [
        f"{launch.case.kernel} ({launch.case.options}), with the GPU as the reference: {text}"
        for position, (wanted, got) in enumerate(zip(launch.results, actual, strict=True))
        if isinstance(wanted, np.ndarray)
        and (text := first_difference(f"argument {position}", recording.type_of(wanted), wanted, got, "CPU"))
    ]


def test_every_operation_and_conversion_is_recorded(recorded):
    kernels = {launch.case.kernel for module in recorded for launch in module.launches}
    assert {f"test_{subject}" for subject in SUBJECTS} - kernels == set()


def test_simulator_gives_what_the_gpu_gave(recorded):
    found = []
    for ptx, launches in recorded:
        with vy.load_ptx(ptx, "sim") as module:
            found += [text for launch in launches for text in differences(launch, launch.repeat(module))]
    assert found == []


def test_reference_gives_what_the_gpu_gave(recorded):
    found = []
    for _, launches in recorded:
        descriptor = describe([launch.case for launch in launches])
        for launch in launches:
            found += differences(launch, on_reference(descriptor, launch.case))
    assert found == []
    assert sum(len(launches) for _, launches in recorded) > 1000
