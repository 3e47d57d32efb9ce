"""What the driver is given for clusters, cooperative launches, structs and other compilers' tensor maps."""

from functools import partial

import numpy as np
import pytest
from runtime.programs import kernel as compiled
from runtime.test_interop import assert_paths_agree

import vyre_py as vy

PTX = """.version 8.0 .target sm_90 .address_size 64
.entry shape(.param .u64 out) {
    .reg .b32 size, low, high; .reg .b64 p; ld.param.u64 p, [out];
    mov.u32 size, %cluster_nctarank; mov.u32 low, %envreg2; mov.u32 high, %envreg1;
    or.b32 low, low, high; min.u32 low, low, 1; st.v2.u32 [p], {size, low};
}
.entry copy(.param .align 64 .b8 from[128], .param .u64 to) {
    .shared .align 128 .b8 tile[64]; .shared .b64 gate; .reg .b64 a, b; .reg .pred done;
    mov.u64 a, from; cvta.param.u64 a, a; ld.param.u64 b, [to];
    mbarrier.init.shared.b64 [gate], 1; fence.proxy.async; mbarrier.arrive.expect_tx.shared.b64 _, [gate], 64;
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [a, {4, 1}], [gate];
    again: mbarrier.try_wait.parity.shared.b64 done, [gate], 0; @!done bra again;
    fence.proxy.async; cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [b, {0, 0}], [tile];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;
}"""


@pytest.fixture
def module(any_gpu):
    if vy.runtime.find_device("cuda").target.sm < 90:
        pytest.skip("needs Hopper")
    return vy.load_ptx(PTX, "cuda")


def test_each_launch_has_its_own_attributes(module):
    out, kernel = vy.DeviceArray.zeros(2, "u32", "cuda"), module["shape"]
    for cluster, cooperative in [(None, False), (2, False), (None, True), (4, True)] * 2:
        named = {"cluster": cluster, "cooperative": cooperative} if cluster or cooperative else {}
        for launch in (
            partial(kernel, out, grid=4, block=1, **named),
            kernel.bind(out, grid=4, block=1, **named),
        ):
            launch()
            size, has_workspace = out.numpy()
            # On a GPU these registers need not be zero in a plain launch.
            assert size == (cluster or 1) and has_workspace >= cooperative


def test_tensor_maps_of_host_and_device_arrays(module):
    x, on_host = np.arange(64, dtype="f4").reshape(8, 8), np.zeros((4, 4), "f4")
    on_device = vy.DeviceArray(on_host, "cuda")
    for source, target in [(x, on_host), (vy.DeviceArray(x, "cuda"), on_device)]:
        maps = vy.TensorMap(source, (4, 4)), vy.TensorMap(target, (4, 4))
        for _ in range(3):
            module["copy"](*maps, grid=1, block=1)
        module["copy"].bind(*maps, grid=1, block=1)()
    assert np.array_equal([on_host, on_device.numpy()], [x[1:5, 4:]] * 2)
    with pytest.raises(vy.LaunchError, match="takes 128 bytes"):
        module["copy"](x, maps[1], grid=1, block=1)


def test_the_fast_path_takes_a_cluster_and_a_struct(gpu, library):
    text = """struct Line { slope: f32; start: u8; }
    kernel k(line: Line, y: out f32[]) workgroup(128) cluster(2) {
        if local_id.x == 0 { y[workgroup_id.x] = line.slope * f32(cluster_rank) + f32(line.start); }
    }"""
    y, line = library.make(gpu, np.zeros(4, "f")), {"slope": 0.0, "start": 0}
    changes = [{"grid": 3}, {"grid": 2}, *({"line": given} for given in [(-0.0, 1), (2.0, 256), (2.0,), 5])]
    assert_paths_agree(gpu, lambda: compiled(text, "cuda"), {"line": (2.0, 1), "y": y, "grid": 4}, changes)
    k = compiled(text, "cuda")
    for start in range(4):
        line |= {"slope": 2.0, "start": start}
        k(line, y, grid=4)
        assert y.read() == [start, start + 2] * 2
