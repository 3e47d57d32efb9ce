"""What a small eager `vyre_py.torch.linear` costs the host, beside PyTorch's own.

Run `python benchmarks/linear.py`. It needs a GPU and PyTorch.
"""

import itertools
import sys
from functools import partial

import torch
import torch._dynamo  # Any optimizer imports it, and calls are then a little slower.
from timing import card, headline, host_times

from vyre_py.torch import Linear, linear

WIDTH = 256


def ratio(label, ours, theirs):
    if not torch.equal(ours(), theirs()):
        sys.exit(f"{label}: the results differ")
    times = host_times({"vyre": ours, "PyTorch": theirs}, calls=200)
    speed = times["PyTorch"] / times["vyre"]
    print(f"{label:<52}{times['vyre'] * 1e6:8.1f}{times['PyTorch'] * 1e6:9.1f}{speed:7.2f}")
    return speed


def whole_numbers(type, *shape):
    """Their sums are exact in any order."""
    return torch.randint(-1, 2, shape, device="cuda").to(type)


def main():
    print(f"{card():<52}{'vyre us':>8}{'PyTorch':>9}{'ratio':>7}")
    ratios = []
    for type, records in itertools.product((torch.bfloat16, torch.float32), (False, True)):
        ours, theirs = (kind(WIDTH, WIDTH, device="cuda", dtype=type) for kind in (Linear, torch.nn.Linear))
        theirs.weight.data, theirs.bias.data = whole_numbers(type, WIDTH, WIDTH), whole_numbers(type, WIDTH)
        ours.load_state_dict(theirs.state_dict())
        x, w, bias = whole_numbers(type, 16, WIDTH), theirs.weight, theirs.bias
        cases = {"with bias": (x, w, bias), "no bias": (x, w), "three axes": (x.view(2, 8, WIDTH), w, bias)}
        label = f"{str(type).removeprefix('torch.')}, {'recording gradients' if records else 'no_grad'}"
        with torch.set_grad_enabled(records):
            for name, arguments in cases.items():
                calls = (partial(function, *arguments) for function in (linear, torch.nn.functional.linear))
                ratios.append(ratio(f"{label}, {name}", *calls))
            ratios.append(ratio(f"{label}, as a module", partial(ours, x), partial(theirs, x)))
    headline("a small eager linear, at worst / PyTorch", min(ratios))


if __name__ == "__main__":
    main()
