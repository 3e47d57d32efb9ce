"""The primitives' scratch memory and launches, through the driver."""

import numpy as np

import vyre_py as vy
from vyre_py import kernels
from vyre_py.kernels.primitives import launch


def test_device_arrays_give_device_arrays(any_gpu, monkeypatch):
    monkeypatch.setattr(launch, "_module", launch._module.__wrapped__)  # No module may outlive its driver.
    host = np.arange(9000, dtype=np.float32) % 7
    x = vy.DeviceArray(host, any_gpu)
    assert kernels.sum(x).numpy() == host.sum()
    np.testing.assert_array_equal(kernels.cumsum(x).numpy(), host.cumsum())
