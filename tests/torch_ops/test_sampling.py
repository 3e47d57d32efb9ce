"""`sample`, against a plain implementation of what docs/sampling.md states."""

import itertools

import numpy as np
import pytest
from torch_ops.layer_checks import TYPES, misaligned, normal, strided, torch
from torch_ops.row_checks import BACKENDS, INF, NAN, assert_replays, on_the_reference

import vyre_py as vy
from vyre_py.torch import sample

SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 5},
    {"top_k": 1},
    {"temperature": 1.3, "top_p": 0.6},
    {"temperature": 30.0, "top_k": 70, "top_p": 0.3},
    {"top_k": 2000, "top_p": 0.0},
    {"temperature": 1e-44},
]


def philox(seed, position, attempt):
    words = [attempt, 0, position % 2**32, position % 2**64 >> 32]
    keys = [seed % 2**32, seed % 2**64 >> 32]
    for _ in range(10):
        a, b = words[0] * 0xD2511F53, words[2] * 0xCD9E8D57
        words = [b >> 32 ^ words[1] ^ keys[0], b % 2**32, a >> 32 ^ words[3] ^ keys[1], a % 2**32]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words[0] + (words[1] << 32)


@np.errstate(all="ignore")
def stated(x, seed, position, temperature=1.0, top_k=0, top_p=1.0):
    if np.isnan(x).any() or x.max() == -INF:
        return -1
    if not temperature:
        return x.argmax()
    power = np.fmax(np.fmin((x - x.max()) * (np.float32(np.log2(np.e)) / np.float32(temperature)), 0), -42)
    coefficients = np.float32([0.001326473, 0.009671513, 0.05550734, 0.2402224, 0.693147, 1])
    whole = np.rint(power)
    weights = np.rint(np.ldexp(np.polyval(coefficients, power - whole), whole.astype(int) + 40)).astype(
        np.uint64
    )
    order = np.argsort(-x, kind="stable")
    if 0 < top_k < len(x):
        weights[x < x[order[top_k - 1]]] = 0
    limit = float(weights.sum()) * float(np.float32(top_p))
    for attempt in itertools.count():
        point = philox(seed, position, attempt) * int(weights.sum()) >> 64
        token = (weights.cumsum() > np.uint64(point)).argmax()
        weights[order[(order == token).argmax() :]] = 0
        if top_p == 1 or not weights.any() or float(weights.sum()) < limit:
            return token


def hard_rows(width, dtype=torch.float32):
    x = 3 * normal(12, width)
    x[1], x[2], x[3], x[4] = x[1].round(), 0.0 * x[2], x[3] - 1e4, 1 + 1e-6 * x[4]
    x[5, 1:], x[6, ::2], x[7, -1], x[8], x[9, ::3], x[10, :-3] = -INF, -INF, NAN, -INF, INF, -INF
    return x.to(dtype)


def assert_as_stated(x, device="cpu", settings=SETTINGS):
    seeds = torch.arange(-3, len(x) - 3) * 0x123456789ABCDE
    for position, options in enumerate(settings, (1 << 32) - 2):
        rows = zip(x.float().numpy(), seeds.tolist(), strict=True)
        expected = [stated(row, seed, position, **options) for row, seed in rows]
        assert sample(x.to(device), seeds.to(device), position, **options).tolist() == expected, options


@pytest.mark.parametrize("width", [1, 2, 33, 1000, 5003])
def test_tokens_are_as_stated(width):
    assert_as_stated(hard_rows(width))


def test_the_reference_finds_no_race():
    with on_the_reference():
        assert_as_stated(hard_rows(1101, torch.bfloat16)[:2], settings=[{"top_k": 3, "top_p": 0.5}])


def test_stored_seeds_keep_their_tokens():
    x = (torch.arange(1000) * 37 % 101 / 16).expand(6, -1)
    stored = [434, 636, 371, 775, 685, 401]
    assert [stated(x[0].numpy(), 2024, position, 0.8, 300, 0.7) for position in range(6)] == stored
    assert sample(x, 2024, torch.arange(6), temperature=0.8, top_k=300, top_p=0.7).tolist() == stored


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (9, 1.0), (None, 0.8), (12, 0.5)])
def test_frequencies(top_k, top_p):
    x, draws = normal(20), 20000
    # The rule of transformers' warpers, with the logits from the least up.
    scores, order = (x.double() / 1.5).sort()
    scores[: 20 - (top_k or 20)] = -INF
    scores[scores.softmax(0).cumsum(0) <= 1 - top_p] = -INF
    expected = draws * scores.softmax(0)
    tokens = sample(x.expand(draws, -1), 1, torch.arange(draws), temperature=1.5, top_k=top_k, top_p=top_p)
    counts, kept = tokens.bincount(minlength=20)[order], expected > 0
    assert not counts[~kept].any()
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    assert 0.001 < torch.special.gammaincc((kept.sum() - 1) / 2, chi_square / 2) < 0.999


def test_a_token_depends_on_its_own_row_and_settings():
    x, seeds = normal(2, 3, 500), torch.tensor([[5], [-1]])
    settings = {
        "temperature": torch.tensor([0, 0.5, 2]),
        "top_k": torch.tensor([3, 0, 50], dtype=torch.int32),
        "top_p": torch.tensor([1, 0.5, 0.75], dtype=torch.float64),
    }
    alone = [
        [
            sample(x[i, j], seed, j, **{name: v[j].item() for name, v in settings.items()}).item()
            for j in range(3)
        ]
        for i, seed in enumerate((np.int64(5), 2**64 - 1))
    ]
    padded = torch.nn.functional.pad(x, (0, 77), value=-INF)
    for same in (x, misaligned(x), strided(x), padded, x.double().requires_grad_()):
        assert sample(same, seeds, torch.arange(3), **settings).tolist() == alone
    assert torch.vmap(lambda *row: sample(*row, torch.arange(3), **settings))(x, seeds).tolist() == alone


def test_no_rows_meta_and_bad_settings_in_tensors():
    assert sample(torch.ones(0, 4), 0, 0).shape == (0,)
    assert sample(torch.ones(2, 3, 4, device="meta"), 0, 0).shape == (2, 3)
    for name, values in (("temperature", [-1, INF, NAN]), ("top_k", [-1] * 3), ("top_p", [-1, 2, NAN])):
        assert sample(torch.ones(3, 4), 0, 0, **{name: torch.tensor(values)}).tolist() == [-1] * 3


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_compiled(device, backend):
    compiled = torch.compile(sample, fullgraph=True, dynamic=True, backend=backend)
    for position, shape in enumerate(((3, 10), (4, 21)), 5):
        x, seeds, options = normal(*shape), torch.arange(shape[0]), {"temperature": 0.9, "top_k": 7}
        with torch.compiler.set_stance("default" if position == 5 else "fail_on_recompile"):
            found = compiled(x.to(device), seeds.to(device), position, **options)
        assert found.tolist() == sample(x, seeds, position, **options).tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": torch.ones(2, 0)}, "logits of shape"),
        ({"logits": torch.ones(1).expand(1 << 24)}, "logits of shape"),
        ({"seed": 1.5}, "seed=1.5"),
        ({"seed": 1 << 64}, "seed="),
        ({"position": torch.ones(2)}, "position="),
        ({"position": torch.arange(3)}, "`position` of shape"),
        ({"seed": torch.arange(2, device="meta")}, "on meta"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": INF}, "temperature"),
        ({"top_k": -1}, "top_k"),
        ({"top_p": NAN}, "top_p"),
    ],
)
def test_what_is_refused(changes, message):
    with pytest.raises(vy.LaunchError, match=message):
        sample(**{"logits": torch.ones(2, 4), "seed": 0, "position": 0} | changes)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES[:3])
def test_tokens_on_a_gpu(dtype):
    for width in (1, 7, 512, 50257, 128256):
        assert_as_stated(hard_rows(width, dtype), "cuda")
    assert_as_stated(hard_rows(600001, dtype)[:2], "cuda")


@pytest.mark.gpu
def test_one_graph_serves_every_step():
    def step(x, seeds, positions):
        return [sample(x, seeds, positions, top_k=40, top_p=0.9)]

    assert_replays(step, normal(64, 3000), torch.arange(64), torch.arange(64) + 9)
