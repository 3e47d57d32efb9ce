"""A model shaped as SmolLM2-135M generates on a GPU, and the CPU replays one sequence of the batch.

`--write FILE` keeps that sequence's record, and `--check FILE` replays one on a machine with no GPU.
"""

import argparse
import json
import os
import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from seeded_models import SMOLLM2_135M, TINY, seeded_model

from vyre_py.torch import make_invariant

replay = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "examples" / "replay.py"))


def generated(shape, count):
    """The prompts have 8 to 39 tokens, so all but one are padded."""
    model = make_invariant(seeded_model(shape, device="cuda"))
    prompts = [[(row * 997 + i * 7919) % shape["vocab_size"] for i in range(8 + row)] for row in range(32)]
    return replay.generate(model, prompts, count, temperature=0.8, top_k=200, top_p=0.95)[13]


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


@torch.no_grad()
def replayed(shape, record):
    model, stock = make_invariant(seeded_model(shape)), seeded_model(shape, dtype=torch.float32)
    first = seconds(lambda: replay.check(model, record))
    print(f"all logits of {len(record['tokens'])} tokens are equal; the first check took {first:.1f} s")
    ids = torch.tensor([record["prompt"] + record["tokens"][:-1]])
    runs = [lambda m=m: m(ids, use_cache=False, logits_to_keep=len(record["tokens"])) for m in (model, stock)]
    ours, theirs = map(min, zip(*([seconds(run) for run in runs] for _ in range(3)), strict=True))
    cores = len(os.sched_getaffinity(0))
    print(
        f"prefill on {cores} cores: {ours:.2f} s, {ours / theirs:.1f} times PyTorch's {theirs:.2f} s in f32"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", type=Path, metavar="FILE")
    parser.add_argument("--check", type=Path, metavar="FILE")
    parser.add_argument("--tiny", action="store_true", help="the small model of the tests")
    options = parser.parse_args()
    shape, count = (TINY, 40) if options.tiny else (SMOLLM2_135M, 256)
    record = replay.read(options.check) if options.check else generated(shape, count)
    if options.write:
        options.write.write_text(json.dumps(record) + "\n", encoding="utf-8")
    else:
        replayed(shape, record)
