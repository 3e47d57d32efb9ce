"""A decode step of attention beside each of PyTorch's backends: bf16, 32 query heads on 8 key heads.

A CUDA graph goes through several caches, as a model's layers do, so that none stays in the L2 cache. Each
backend is also given the heads of a group as the queries of one head, and its better time counts.
Bounds checks are on. The last table has the host's time for an eager call.
"""

import itertools
import warnings
from functools import partial

import torch
from timing import card, gpu_times, headline, host_times, replay_of
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import vyre_py.torch
from vyre_py.kernels import attention

HEADS, KEY_HEADS = 32, 8
SHAPES = [(32, 2048), (1, 16384), (1, 2000), (1, 1024), (1, 128), (8, 5000), (128, 512)]
BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
LEAST_BYTES, MOST_LAYERS = 400e6, 64


def random_layers(batch, keys, head):
    count = min(MOST_LAYERS, max(4, int(LEAST_BYTES / (4 * batch * KEY_HEADS * keys * head)) + 1))
    q = torch.randn(batch, HEADS, 1, head, dtype=torch.bfloat16, device="cuda")
    caches = torch.randn(count, 2, batch, KEY_HEADS, keys, head, dtype=torch.bfloat16, device="cuda")
    return [(q, k, v) for k, v in caches]


def captured(function, layers):
    return replay_of([partial(function, *layer) for layer in layers])


def as_queries(q, k, v):
    return scaled_dot_product_attention(q.view(len(q), KEY_HEADS, -1, q.shape[-1]), k, v)


def peers(layers):
    forms = {"": partial(scaled_dot_product_attention, enable_gqa=True), ", as queries": as_queries}
    for name in BACKENDS:
        for form, function in forms.items():
            with sdpa_kernel(BACKENDS[name]), warnings.catch_warnings(action="ignore"):
                try:
                    function(*layers[0])
                except RuntimeError:  # It has no kernel for this form.
                    continue
                replay = captured(function, layers)
            yield name + form, replay


def compare(batch, keys, head):
    layers = random_layers(batch, keys, head)
    expected = scaled_dot_product_attention(*layers[0], enable_gqa=True)
    torch.testing.assert_close(attention.forward(*layers[0]), expected, rtol=2**-6, atol=2**-9)
    times = gpu_times({"vyre": captured(attention.forward, layers), **dict(peers(layers))})
    own = times.pop("vyre")
    best = min(times, key=times.get)
    rate = 4 * batch * KEY_HEADS * keys * head * len(layers) / own / 1e9
    print(
        f"head {head:3} {batch:3} x {keys:5}  vyre {own / len(layers) * 1e6:6.1f} us {rate:5.0f} GB/s"
        f"  {best:21} {times[best] / len(layers) * 1e6:6.1f} us  {times[best] / own:.2f}",
        flush=True,
    )
    return times[best] / own


def host_time(label, lengths):
    """With transposed views, as a model has them. cuDNN is left out, since it plans anew for each length."""
    q, k, v = (
        torch.randn(1, length, heads, 64, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
        for length, heads in ((1, HEADS), (max(lengths), KEY_HEADS), (max(lengths), KEY_HEADS))
    )
    functions = {
        "attention.forward": attention.forward,
        "vyre_py.torch": partial(vyre_py.torch.scaled_dot_product_attention, enable_gqa=True),
        "PyTorch": partial(scaled_dot_product_attention, enable_gqa=True),
    }
    # The contenders take the lengths in turn, so that none finds what another has just cached.
    steps = itertools.cycle([(q, k[:, :, :length], v[:, :, :length]) for length in lengths])
    calls = {name: lambda function=function: function(*next(steps)) for name, function in functions.items()}
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), torch.no_grad():
        times = host_times(calls, calls=20, rounds=15)
    print(f"{label:32}", *(f"{name} {time * 1e6:5.1f} us" for name, time in times.items()), sep="  ")


if __name__ == "__main__":
    print(card())
    ratios = {(head, *shape): compare(*shape, head) for head in (128, 64) for shape in SHAPES}
    headline("decode attention, 32 x 2,048 / PyTorch's fastest", ratios[128, 32, 2048])
    host_time("500 keys at every call", [500])
    host_time("one more key at each call", range(100, 1000))
    host_time("the same, in two segments", range(1100, 2000))
