"""`sum`, `cumsum` and `sort` beside PyTorch, on 2^26 f32. Each call makes its own result and scratch."""

import argparse
from functools import partial

import torch
from timing import card, gpu_times, headline

from vyre_py import kernels
from vyre_py.kernels.primitives import launch
from vyre_py.kernels.primitives.job import Job
from vyre_py.kernels.primitives.launch import Tiling

COUNT = 1 << 26
VARIANTS = {
    "sum": [Tiling(256, 4), Tiling(512, 4), Tiling(512, 8), Tiling(128, 16)],
    "cumsum": [
        Tiling(256, 4, 6),
        Tiling(128, 8, 8),
        Tiling(512, 8, 2),
        Tiling(128, 16, 5),
        Tiling(256, 16, 2),
    ],
    "sort": [Tiling(256, 32, 4, 8), Tiling(256, 24, 5, 2), Tiling(384, 24, 3, 4), Tiling(512, 32, 2, 4)],
}


def with_tiling(name, x, tiling):
    with Job(x, None, "auto", None) as job:
        return getattr(launch, name)(job, job.result(() if name == "sum" else (len(x),), ["f32"]), tiling)


def check(name, x, run):
    got = run()
    if name == "sort":
        assert torch.equal(got, x.sort().values)
    else:
        exact = x.sum(dtype=torch.float64) if name == "sum" else x.cumsum(0, dtype=torch.float64)
        assert (got - exact).abs().max() < 0.02
    assert all(torch.equal(run(), got) for _ in range(3))


def compare(name, x, peers, tilings):
    """The first peer is the one that ratios are to."""
    ours = {"vyre": partial(getattr(kernels, name), x)}
    ours |= {f"  {tuple(tiling)}": partial(with_tiling, name, x, tiling) for tiling in tilings}
    for run in ours.values():
        check(name, x, run)
    times = gpu_times(peers | ours)
    peer, peer_time = next(iter(times.items()))
    for label, seconds in times.items():
        print(f"{name:7} {label:24} {seconds * 1e6:8.1f} us  {peer_time / seconds:.3f}")
    headline(f"kernels.{name} / {peer}", peer_time / times["vyre"])


def keys_only_peer(x):
    """`torch.sort` also makes 64-bit indices, so CuPy's sort of the keys alone is the fair peer."""
    import cupy

    keys = cupy.from_dlpack(x)
    return {"CuPy": lambda: cupy.sort(keys)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", action="store_true", help="also time other tilings")
    parser.add_argument("--no-cupy", action="store_true", help="compare the sort with PyTorch alone")
    options = parser.parse_args()
    print(card())
    x = torch.randn(COUNT, device="cuda")
    all_peers = {
        "sum": {"PyTorch": x.sum},
        "cumsum": {"PyTorch": partial(x.cumsum, 0), "device copy": x.clone},
        "sort": ({} if options.no_cupy else keys_only_peer(x)) | {"PyTorch, with indices": x.sort},
    }
    for name, peers in all_peers.items():
        compare(name, x, peers, VARIANTS[name] * options.variants)
