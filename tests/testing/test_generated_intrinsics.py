"""Generated programs with asynchronous copies, products, budgets and absent buffers."""

from itertools import count

import pytest

from vyre_py.cli import main
from vyre_py.ir import typed as t
from vyre_py.ir.intrinsics import INTRINSICS
from vyre_py.testing import filetest
from vyre_py.testing.fuzzing import differential
from vyre_py.testing.fuzzing.case import Options
from vyre_py.testing.fuzzing.differential import Failure, case_ptx, describe, run_cases
from vyre_py.testing.fuzzing.programs import MODULE_SIZE, seeded_case, seeded_options
from vyre_py.testing.fuzzing.shrink import as_file_test, shrink

AMPERE, HOPPER = Options(80, intrinsics="sm_80"), Options(intrinsics="sm_90a")
FEATURES = {
    "copy": (AMPERE, lambda case: "async_copy" in case.source),
    "fragment": (AMPERE, lambda case: "load_fragment" in case.source),
    "tile": (HOPPER, lambda case: "tile_load" in case.source),
    "budget": (
        Options(ulp_budget=64),
        lambda case: " exp2(" in case.source and "ex2.approx" in case_ptx(case),
    ),
    "absent": (Options(), lambda case: any(value is None for value in case.arguments)),
}


def cases_with(feature):
    options, has_it = FEATURES[feature]
    return filter(has_it, (seeded_case(seed, 80, options) for seed in count()))


def first_with(feature):
    return next(cases_with(feature))


def test_every_intrinsic_is_generated():
    cases = [seeded_case(seed, options=HOPPER) for seed in range(96)]
    kernels = [kernel.function for kernel in describe(cases).kernels.values()]
    nodes = [node for kernel in kernels for node in t.reached_nodes(kernel)]
    found = {node.intrinsic.name for node in nodes if isinstance(node, t.Special)}
    of_clusters = {name for name in INTRINSICS if name.startswith("cluster_")} | {"tile_multicast"}
    of_dependent_launch = {"grid_dependency_wait", "launch_dependents"}
    assert (
        set(INTRINSICS) - found == {"arrive", "set_registers", "tile_add"} | of_clusters | of_dependent_launch
    )
    products = [node for node in nodes if isinstance(node, t.Special) and node.intrinsic.name == "mma"]
    factors = {node.args[0].type.element.name for node in products}
    assert factors == {"f16", "bf16", "f32", "i8", "u8", "f8e4m3", "f8e5m2"}


@pytest.mark.parametrize("feature", FEATURES)
def test_the_devices_agree_and_the_case_is_a_file_test(feature):
    case = first_with(feature)
    tally = run_cases([case], ["sim", "cpu"])
    assert (tally.failures, tally.agreed) == ([], 1)
    filetest.read(as_file_test(Failure(case, "sim", "mismatch", "none"))).run("sim")


def test_each_device_is_compared_as_its_own_card():
    tally = run_cases([first_with("fragment")], ["sim:sm_80", "sim:sm_90"])
    assert (tally.failures, tally.agreed) == ([], 1)


def test_a_wrong_copy_is_cut_down(monkeypatch):
    right = differential.descriptor_to_ptx
    with monkeypatch.context() as patch:
        patch.setattr(
            differential, "descriptor_to_ptx", lambda d: right(d).replace("wait_group 0", "wait_group 9")
        )
        cases = cases_with("copy")
        failure = next(failure for case in cases for failure in run_cases([case], ["sim"]).failures)
        smallest = shrink(failure, seconds=1.5)
    assert "async_copy" in smallest.case.source
    assert len(smallest.case.source) < len(failure.case.source)
    filetest.read(as_file_test(smallest)).run("sim")


@pytest.mark.parametrize("device", ["sim:sm_75", "sim:sm_100"])
def test_fuzz_keeps_to_what_the_device_has(device):
    seeds = (seed for seed in count(0, MODULE_SIZE) if seeded_options(seed).intrinsics == "sm_90a")
    seed = str(next(seed for seed in seeds if "mma_async" in seeded_case(seed).source))
    assert main(["fuzz", "--seed", seed, "--count", "1", "--device", device]) == 0
