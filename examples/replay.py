"""Generates text with a record of it, which any machine can check bit for bit, with no GPU.

    python examples/replay.py generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?" record.json
    python examples/replay.py check record.json

It needs PyTorch and transformers. docs/models.md describes the record.
"""

import argparse
import hashlib
import inspect
import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import vyre_py as vy
from vyre_py.runtime import device_of, find_device
from vyre_py.torch import make_invariant, sample

FORMAT, VERSION = "vyre-replay", 1
FIELDS = {
    **{"model": str, "weights": str, "card": str, "seed": int},
    **{"temperature": (int, float), "top_k": (int, type(None)), "top_p": (int, float)},
    **{"prompt": list, "tokens": list, "logits": list},
}
SAMPLING = "temperature", "top_k", "top_p"


class ReplayError(Exception):
    """The record cannot be read, or this model did not write it."""


def as_bytes(tensor):
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def logits_digest(row):
    return hashlib.sha256(as_bytes(row)).hexdigest()[:16]


def weights_digest(model):
    digest = hashlib.sha256()
    for name, weight in sorted(model.state_dict().items()):
        digest.update(f"{name} {weight.dtype} {list(weight.shape)}\n".encode())
        digest.update(as_bytes(weight))
    return digest.hexdigest()


@torch.no_grad()
def generate(model, prompts, count, seed=0, temperature=1.0, top_k=None, top_p=1.0):
    """A record for each prompt, a list of tokens. They run as one batch, and prompt `i` has `seed + i`."""
    sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    common = {"format": FORMAT, "version": VERSION, "model": model.name_or_path, **sampling}
    common["weights"] = weights_digest(model)
    common["card"] = f"sm_{find_device(device_of(model.parameters())).target.sm}"
    records = [
        {**common, "seed": seed + i, "prompt": list(prompt), "tokens": [], "logits": []}
        for i, prompt in enumerate(prompts)
    ]
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]

    width = max(map(len, prompts))
    padded = torch.tensor(
        [[-1] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=model.device
    )
    tokens, mask = padded.clamp(min=0), padded >= 0
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache = {keyword: DynamicCache(config=model.config)}
    seeds = seed + torch.arange(len(prompts), device=model.device)
    for _ in tqdm(range(count), "generating", unit="token"):
        logits = model(tokens, attention_mask=mask, use_cache=True, logits_to_keep=1, **cache).logits[:, -1]
        tokens = sample(logits, seeds, mask.sum(1), **sampling)[:, None]
        mask = torch.nn.functional.pad(mask, (0, 1), value=True)
        for record, token, row in zip(records, tokens[:, 0].tolist(), logits.cpu(), strict=True):
            if not record["tokens"] or record["tokens"][-1] not in ends:
                record["tokens"].append(token)
                record["logits"].append(logits_digest(row))
        if all(record["tokens"][-1] in ends for record in records):
            break
    return records


@torch.no_grad()
def check(model, record):
    """One prefill on the CPU. Raises `ReplayError` at the first token that differs."""
    if weights_digest(model) != record["weights"]:
        raise ReplayError("the weights are not those that wrote the record")
    prompt, tokens, vocabulary = record["prompt"], record["tokens"], range(model.config.vocab_size)
    if not all(token in vocabulary for token in prompt + tokens):
        raise ReplayError("the record has a token that is not in the model's vocabulary")

    layers = max((m for m in model.modules() if isinstance(m, torch.nn.ModuleList)), key=len)
    with (
        patch.dict(os.environ, VYRE_DEVICE=f"cpu:{record['card']}"),  # To round as that card does.
        tqdm(desc="replaying", total=len(layers) + 1, unit="layer") as bar,
    ):
        hooks = [m.register_forward_hook(lambda *_: bar.update() and None) for m in (*layers, model)]
        try:
            logits = model(
                torch.tensor([prompt + tokens[:-1]]), use_cache=False, logits_to_keep=len(tokens)
            ).logits[0]
        finally:
            for hook in hooks:
                hook.remove()
        positions = len(prompt) + torch.arange(len(tokens))
        drawn = sample(
            logits, record["seed"], positions, **{name: record[name] for name in SAMPLING}
        ).tolist()

    for i, (token, digest) in enumerate(zip(tokens, record["logits"], strict=True)):
        if logits_digest(logits[i]) != digest:
            raise ReplayError(f"token {i} of the generated ones differs: its logits are not those recorded")
        if drawn[i] != token:
            raise ReplayError(
                f"token {i} of the generated ones differs: {token} is recorded, {drawn[i]} is drawn"
            )


def read(path):
    try:
        record = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ReplayError(f"{path} is not JSON: {error}") from None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ReplayError(f"{path} is not a {FORMAT} record")
    if record.get("version") != VERSION:
        raise ReplayError(f"{path} has version {record.get('version')}, and this program reads {VERSION}")
    for name, kind in FIELDS.items():
        if name not in record or not isinstance(record[name], kind):
            raise ReplayError(f"{path} lacks `{name}`, or it has the wrong type")
    if not all(type(token) is int for token in record["prompt"] + record["tokens"]):
        raise ReplayError(f"{path} has a token that is no integer")
    if not (record["prompt"] and record["tokens"] and len(record["tokens"]) == len(record["logits"])):
        raise ReplayError(f"{path} needs a prompt, some tokens, and a digest of logits for each of those")
    return record


def load(name):
    return make_invariant(AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16))


def run_generate(options):
    if options.tokens < 1:
        raise ReplayError("--tokens must be 1 or more")
    if options.record.exists() or not options.record.parent.is_dir():
        raise ReplayError(f"{options.record} exists already, or its folder does not: name another file")
    tokenizer, text = AutoTokenizer.from_pretrained(options.model), options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    prompt = tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)
    if not prompt:
        raise ReplayError("the prompt is empty")
    model = load(options.model).to("cuda" if torch.cuda.is_available() else "cpu")
    sampling = {name: getattr(options, name) for name in SAMPLING}
    [record] = generate(model, [prompt], options.tokens, options.seed, **sampling)
    options.record.write_text(json.dumps(record) + "\n", encoding="utf-8")
    print(tokenizer.decode(record["tokens"], skip_special_tokens=True))


def run_check(options):
    record = read(options.record)
    check(load(options.model or record["model"]), record)
    print(f"All {len(record['tokens'])} tokens and their logits are as recorded, on {record['card']}.")


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    writer = commands.add_parser("generate", help="print an answer, and write its record")
    writer.add_argument("model", help="a name on Hugging Face's hub, or a folder")
    writer.add_argument("prompt")
    writer.add_argument("record", type=Path)
    writer.add_argument("--tokens", type=int, default=64, help="at most this many (64)")
    writer.add_argument("--seed", type=int, default=0)
    writer.add_argument("--temperature", type=float, default=0.7)
    writer.add_argument("--top-k", type=int)
    writer.add_argument("--top-p", type=float, default=0.9)
    writer.set_defaults(run=run_generate)
    checker = commands.add_parser("check", help="replay a record on the CPU")
    checker.add_argument("record", type=Path)
    checker.add_argument("--model", help="where the model is, if not where the record says")
    checker.set_defaults(run=run_check)
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (ReplayError, vy.VyreError, OSError) as error:
        sys.exit(f"replay: {error}")


if __name__ == "__main__":
    main()
