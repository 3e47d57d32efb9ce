"""A model shaped as Llama 3.2 1B, converted by `make_invariant`, beside the stock one in the same mode."""

import copy
import sys
from functools import partial

import timing
import torch
from seeded_models import LLAMA_1B, seeded_model
from transformers import StaticCache

from vyre_py.torch import log_softmax, make_invariant, sample

PROMPT, CACHE = 512, 640


def tokens(batch, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(LLAMA_1B["vocab_size"], (batch, length), generator=generator).cuda()


def report(label, times, note=""):
    print(f"{label}: vyre {times['vyre'] * 1e3:.2f} ms, stock {times['stock'] * 1e3:.2f} ms{note}")
    timing.headline(f"Llama 1B, {label}, to stock", times["stock"] / times["vyre"])


def wall_times(contenders, rounds):
    """Until the GPU is done, so the host's time counts where it is the longer."""

    def finished(run):
        return lambda: (run(), torch.cuda.synchronize())

    for run in contenders.values():
        run()
    return timing.host_times({name: finished(run) for name, run in contenders.items()}, 1, rounds)


@torch.no_grad()
def prefill(models):
    for batch, length in (1, 2048), (8, 2048):
        ids = tokens(batch, length)
        runs = {name: partial(m, ids, logits_to_keep=1) for name, m in models.items()}
        report(f"prefill of {batch} x {length}", wall_times(runs, 7))


def decode_step(model, batch):
    cache = StaticCache(model.config, max_cache_len=CACHE)
    model(tokens(batch, PROMPT), past_key_values=cache, logits_to_keep=1)
    token = tokens(batch, 1)
    replay = timing.replay_of([lambda: model(token, past_key_values=cache)])
    return lambda held=(cache, token): replay()


@torch.no_grad()
def decode(models):
    source = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    copy_rate = 2 * source.numel() / timing.gpu_times({"copy": source.clone})["copy"]
    model = models["vyre"]
    weights = sum(weight.nbytes for weight in model.parameters())
    config = model.config
    keys_and_values = 4 * PROMPT * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    for batch in 1, 32:
        times = timing.gpu_times({name: decode_step(m, batch) for name, m in models.items()})
        shares = [(weights + batch * keys_and_values) / seconds / copy_rate for seconds in times.values()]
        note = "; weights and cache move at " + " and ".join(f"{share:.2f}" for share in shares)
        report(f"decode graph, batch {batch}", times, f"{note} of a copy's {copy_rate / 1e9:.0f} GB/s")


def generate(models):
    for batch in 1, 32:
        ids = tokens(batch, 128)
        mask = torch.ones_like(ids)
        for row in range(batch):
            mask[row, :row] = 0
        options = {"attention_mask": mask, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
        runs = {name: partial(m.generate, ids, **options) for name, m in models.items()}
        report(f"eager generate, batch {batch}", wall_times(runs, 5))


def trainer(model):
    model = copy.deepcopy(model).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step(ids):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return model, step


def train(models):
    ids = tokens(4, 2048)
    runs = {name: partial(trainer(model)[1], ids) for name, model in models.items()}
    report("training step of 4 x 2048", wall_times(runs, 3))


def train_twice(models):
    for name, model in models.items():
        ends = []
        for _ in range(2):
            trained, step = trainer(model)
            losses = [step(tokens(2, 1024, seed % 5)) for seed in range(50)]
            ends.append(list(trained.parameters()))
        differing = sum((a != b).sum().item() for a, b in zip(*ends, strict=True))
        print(f"{name}: 50 steps, loss {losses[0]:.2f} to {losses[-1]:.2f}; {differing:,} weights differ")


def sampler_and_trainer(models):
    """32 sequences are decoded together. The trainer takes eight of them in one pass, with gradients."""
    for name, model in models.items():
        ids, new, cache, sampled = tokens(32, 100), 32, None, []
        with torch.inference_mode():
            for _ in range(new):
                out = model(ids if cache is None else ids[:, -1:], past_key_values=cache, logits_to_keep=1)
                logits, cache = out.logits[:, -1].float(), out.past_key_values
                ids = torch.cat([ids, sample(logits, torch.arange(32).cuda(), ids.shape[1])[:, None]], 1)
                sampled.append(log_softmax(logits, -1).gather(1, ids[:, -1:]))
        ids = ids[:8].clone()
        logits = model.train()(ids, use_cache=False).logits[:, -new - 1 : -1].float()
        model.eval()
        gaps = (
            log_softmax(logits, -1).gather(2, ids[:, -new:, None])[..., 0] - torch.cat(sampled, 1)[:8]
        ).abs()
        print(
            f"{name}: log-probabilities differ by up to {gaps.max():.4g}, in {(gaps > 0).float().mean():.0%}"
        )


PARTS = prefill, decode, generate, train, train_twice, sampler_and_trainer

if __name__ == "__main__":
    print(timing.card())
    stock = seeded_model(LLAMA_1B, device="cuda")
    models = {"vyre": make_invariant(copy.deepcopy(stock)), "stock": stock}
    for part in PARTS:
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part(models)
