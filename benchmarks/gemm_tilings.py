"""Times each of Hopper's GEMM tilings beside cuBLAS, and the one that the cost model picks.

    python benchmarks/gemm_tilings.py [M,K,N ...]

Where the pick is not the quickest, adjust the rates and overheads in `kernels/gemm/tilings.py`.
"""

import sys
from unittest import mock

import torch
from gemm import LARGE, compare, pairs
from timing import card

from vyre_py.kernels.gemm import launch, tilings


def ratios(pair):
    """For the model's pick, and then for each tiling that it had to choose from."""
    launch.forget_plans()
    with mock.patch.object(tilings, "candidates", wraps=tilings.candidates) as asked:
        peer, ours = compare(*pair)
    yield f"picked {peer / ours:.2f}"
    for tiling in tilings.candidates(*asked.call_args.args):
        launch.forget_plans()
        with mock.patch.object(tilings, "TILINGS", [tiling]):
            peer, ours = compare(*pair)
        yield f"{tiling.rows}x{tiling.cols}x{tiling.depth} {peer / ours:.2f}"


if __name__ == "__main__":
    torch.backends.cuda.matmul.allow_tf32 = False
    print(card())
    for type in (torch.float32, torch.bfloat16):
        for shape in [tuple(map(int, text.split(","))) for text in sys.argv[1:]] or LARGE:
            for function, pair in pairs(*shape, type).items():
                print(type, shape, function, *ratios(pair), sep=" | ", flush=True)
