"""Cooperative launches through the driver, on each path of a launch."""

import re

import numpy as np
import pytest

import vyre_py as vy

REVERSE = vy.parse("""
kernel reverse(x: inout u32[]) workgroup(64) {
    let other = x[len(x) - 1 - global_id.x];
    grid_barrier();
    x[global_id.x] = other + 1;
}
""")


def test_every_path_is_cooperative_and_names_the_grid_that_fits(any_gpu):
    kernel, start = vy.compile(REVERSE, device=any_gpu)["reverse"], np.arange(192, dtype=np.uint32)
    x = vy.DeviceArray(start, any_gpu)
    for _ in range(4):
        kernel(x)
    kernel.bind(x)()
    np.testing.assert_array_equal(x.numpy(), start[::-1] + 5)
    for launch in (kernel, kernel.bind):
        with pytest.raises(vy.LaunchError, match="resident at once") as caught:
            launch(x, grid=1 << 20)
    most = int(re.search(r"grid=(\d+)", caught.value.fix)[1])
    start = np.arange(64 * most, dtype=np.uint32)
    x = vy.DeviceArray(start, any_gpu)
    kernel(x)
    np.testing.assert_array_equal(x.numpy(), start[::-1] + 1)
    with pytest.raises(vy.LaunchError, match=f"grid={most} or less"):
        kernel(x, grid=most + 1)
