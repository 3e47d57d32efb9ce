"""The operators of docs/operators.md in bf16, beside the quicker of eager PyTorch and `torch.compile`.

Run `python benchmarks/norms.py`, or name some of its cases. It needs a GPU and PyTorch. Large sizes are timed
in CUDA graphs, forward and then in both passes. A step of decoding is timed in a graph of many calls, and on
the host without one.
"""

import sys
from functools import partial

import torch
import torch.nn.functional as F
from timing import card, gpu_times, headline, host_times, replay_of

import vyre_py.torch as vt

ELEMENTS, DECODED, CALLS = 1 << 27, 8, 50
VOCABULARY = 128256


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def norm(name, width, rows):
    functions = getattr(vt, name), getattr(F, name)
    ours, theirs = (lambda x, *p, f=f: f(x, (width,), *p, eps=1e-5) for f in functions)
    parameters = [normal(width) for _ in range(1 + (name == "layer_norm"))]
    return ours, theirs, [normal(rows or ELEMENTS // width, width), *parameters]


def gate(name, rows):
    inputs = [normal(rows or ELEMENTS // 8192, 8192) for _ in range(2)]
    return getattr(vt, f"{name}_gate"), lambda gate, up: getattr(F, name)(gate) * up, inputs


def rope(rows):
    batch, length = (rows, 1) if rows else (8, 4096)
    positions, frequencies = torch.arange(length, device="cuda")[None], vt.rope_frequencies(128, 5e5).cuda()
    cos, sin = vt.rope_tables(positions, frequencies, dtype=torch.bfloat16)

    def turned(x):
        return x * cos[:, None] + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin[:, None]

    inputs = [normal(batch, length, heads, 128).transpose(1, 2) for heads in (32, 8)]
    return lambda q, k: vt.rope(q, k, cos, sin), lambda q, k: (turned(q), turned(k)), inputs


def embedding(frequent, rows):
    """One token takes the share `frequent` of the positions."""
    tokens = torch.randint(VOCABULARY, (rows or 16384,), device="cuda")
    tokens[torch.rand(len(tokens), device="cuda") < frequent] = 5
    return partial(vt.embedding, tokens), partial(F.embedding, tokens), [normal(VOCABULARY, 2048)]


CASES = {f"rms_norm-{width}": partial(norm, "rms_norm", width) for width in (128, 4096, 16384)}
CASES |= {f"layer_norm-{width}": partial(norm, "layer_norm", width) for width in (768, 4096)}
CASES |= {f"{name}_gate": partial(gate, name) for name in ("silu", "gelu")}
CASES |= {"rope": rope}
CASES |= {f"embedding-{percent}%": partial(embedding, percent / 100) for percent in (5, 50)}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def both_passes(function, inputs, slopes):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = as_tuple(function(*leaves))
    return *(y.detach() for y in results), *torch.autograd.grad(results, leaves, slopes)


def report(label, times, calls=1):
    ratio = min(seconds for name, seconds in times.items() if name != "vyre") / times["vyre"]
    figures = "".join(f"{name:>10} {seconds / calls * 1e6:7.1f} us" for name, seconds in times.items())
    print(f"{label:<36}{ratio:6.2f}{figures}", flush=True)
    return ratio


def contenders(ours, theirs):
    torch.compiler.reset()
    return {"vyre": ours, "eager": theirs, "compiled": torch.compile(theirs, dynamic=False)}


def large(name):
    ours, theirs, inputs = CASES[name](None)
    slopes = [torch.randn_like(y) for y in as_tuple(ours(*inputs))]
    for found, expected in zip(*(both_passes(f, inputs, slopes) for f in (ours, theirs)), strict=True):
        if (found - expected).abs().max() > expected.abs().max() / 32:
            sys.exit(f"{name}: the results differ")
    functions = contenders(ours, theirs)
    forward = {label: replay_of([partial(f, *inputs)]) for label, f in functions.items()}
    report(f"{name}, forward", gpu_times(forward))
    both = {label: replay_of([partial(both_passes, f, inputs, slopes)]) for label, f in functions.items()}
    return report(f"{name}, both passes", gpu_times(both))


def decoding(name):
    ours, theirs, inputs = CASES[name](DECODED)
    calls = {label: partial(f, *inputs) for label, f in contenders(ours, theirs).items()}
    graphs = {label: replay_of([call] * CALLS) for label, call in calls.items()}
    report(f"{name}, {DECODED} rows", gpu_times(graphs, flush_l2=False), CALLS)
    report(f"{name}, on the host", host_times(calls, CALLS, rounds=15))


def main():
    print(card())
    ratios = []
    for name in sys.argv[1:] or CASES:
        ratios.append(large(name))
        decoding(name)
    headline("norms, gates, RoPE, embedding: worst of both passes / PyTorch", min(ratios))


if __name__ == "__main__":
    main()
