import pytest

from vyre_py.runtime import find_device


def _skip_unless(device, has_enough, what):
    if not has_enough(find_device(device).target):
        pytest.skip(f"needs {what}")
    return device


@pytest.fixture(
    params=["reference", "sim:sm_80", "sim:sm_90a", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    """Every device with tensor cores. Fragments are stored differently before sm_90."""
    return _skip_unless(request.param, lambda target: target.has_tensor_cores, "sm_80 or later")


@pytest.fixture(params=["reference", "sim:sm_90a", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def hopper(request):
    """Every device with Hopper's instructions and rounding."""
    return _skip_unless(request.param, lambda target: target.has_hopper_instructions, "a Hopper GPU")
