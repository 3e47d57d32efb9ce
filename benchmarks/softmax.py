"""Softmax, cross-entropy and sampling of `vyre_py.torch` beside PyTorch's, and the host's time for a call.

Times are of CUDA graphs. --all adds other shapes, and Inductor as a peer, which takes minutes to compile.
"""

import sys
from functools import partial

import torch
from timing import card, gpu_times, headline, host_times, replay_of
from torch.nn import functional

import vyre_py.torch as vt

ALL = "--all" in sys.argv
VOCABULARY = 128256
SHAPES = [((1 << 27) // width, width) for width in (128, 1001, 4096, 32768)] + [(4096, VOCABULARY)]
SHAPES += [(8, VOCABULARY)]
SETTINGS = [{}, {"top_k": 50}, {"top_p": 0.9}, {"top_k": 50, "top_p": 0.9}]


def both_passes(function, x, argument, dy):
    return torch.autograd.grad(function(x := x.detach().requires_grad_(), argument), x, dy)


def compare(name, dtype, rows, width):
    x = 3 * torch.randn(rows, width, device="cuda", dtype=dtype)
    argument = torch.randint(width, (rows,), device="cuda") if name == "cross_entropy" else -1
    ours, theirs = getattr(vt, name), getattr(functional, name)
    functions = {"vyre": ours, "PyTorch": theirs}
    is_headline = (rows, width) == (4096, VOCABULARY) and name != "softmax"
    if ALL and is_headline:
        functions["Inductor"] = torch.compile(lambda *arguments: theirs(*arguments), dynamic=False)
    dy = ours(x, argument)
    torch.testing.assert_close(dy, theirs(x.float(), argument).to(dtype), rtol=0.01, atol=1e-5)
    for passes, run in (
        ("forward", lambda f: f(x, argument)),
        ("both", lambda f: both_passes(f, x, argument, dy)),
    ):
        times = gpu_times({label: replay_of([partial(run, f)]) for label, f in functions.items()}, rounds=7)
        own = times.pop("vyre")
        label = f"{name}, {passes}, {rows} x {width} {str(dtype).removeprefix('torch.')}"
        print(f"{label:52} {own * 1e6:7.1f} us", *(f"{peer} {t / own:.2f}" for peer, t in times.items()))
        if is_headline and passes == "both":
            headline(f"{label} / {'' if ALL else 'eager '}PyTorch", min(times.values()) / own)


def pytorch_sample(logits, top_k=None, top_p=1.0):
    """As servers do it: a sort of as few logits as it can, and exponential noise, which needs no wait."""
    tokens = None
    if top_k or top_p < 1:
        logits, tokens = logits.topk(top_k) if top_k else logits.sort(descending=True)
    p = logits.softmax(-1, dtype=torch.float32)
    if top_p < 1:
        p = p * (p.cumsum(-1) - p < top_p)
    chosen = (p / torch.empty_like(p).exponential_()).argmax(-1, keepdim=True)
    return chosen if tokens is None else tokens.gather(-1, chosen)


def sampling(dtype, rows):
    x, seeds = (
        3 * torch.randn(rows, VOCABULARY, device="cuda", dtype=dtype),
        torch.arange(rows, device="cuda"),
    )
    pairs = [(partial(vt.sample, x, seeds, 0, temperature=0), partial(x.argmax, -1))]
    pairs += [(partial(vt.sample, x, seeds, 0, **s), partial(pytorch_sample, x, **s)) for s in SETTINGS]
    for pair in pairs:
        own, peer = gpu_times({run: replay_of([run]) for run in pair}, flush_l2=False).values()
        print(f"sample {rows:3} {dtype} {pair[0].keywords!s:30} {own * 1e6:6.1f} us PyTorch {peer / own:.2f}")
    if (rows, dtype) == (32, torch.float32):
        headline("sample, top-k and top-p, 32 rows / PyTorch", peer / own)


def calls():
    x, target = torch.randn(8, 1000, device="cuda"), torch.arange(8, device="cuda")
    contenders = {
        f"{module.__name__}.{name}": partial(getattr(module, name), x, argument)
        for name, argument in (("softmax", -1), ("cross_entropy", target))
        for module in (vt, functional)
    }
    contenders["cross_entropy of each row"] = partial(vt.cross_entropy, x, target, reduction="none")
    contenders["sample"] = partial(vt.sample, x, target, target, top_k=50)
    for label, seconds in host_times(contenders, calls=100).items():
        print(f"a call of {label:36} {seconds * 1e6:5.1f} us")


if __name__ == "__main__":
    print(card())
    calls()
    for dtype in (torch.float32, torch.bfloat16) if ALL else (torch.float32,):
        for rows in (1, 32, 512) if ALL else (1, 32):
            sampling(dtype, rows)
    for dtype in (torch.float32, torch.bfloat16):
        for name in ["softmax"] * ALL + ["log_softmax", "cross_entropy"]:
            for shape in SHAPES if ALL else [(4096, VOCABULARY)]:
                compare(name, dtype, *shape)
