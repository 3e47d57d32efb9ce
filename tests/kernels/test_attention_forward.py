"""Attention's contract: its error against f64, and a query's bits wherever and however it is computed."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import vyre_py as vy
from vyre_py.gate import check
from vyre_py.ir.limits import LARGE_KERNEL_OPERATIONS
from vyre_py.kernels import attention
from vyre_py.kernels.attention import portable
from vyre_py.kernels.attention.problem import Options, describe

BF16, F16 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)
gpu = pytest.mark.gpu
# The CPU compiles for seconds, so it has one head size. Its sequences reach into a third segment.
CASES = [
    ("cpu", 24, BF16),
    pytest.param("cuda", 64, F16, marks=gpu),
    pytest.param("cuda", 128, BF16, marks=gpu),
]
everywhere = pytest.mark.parametrize(("device", "head", "dtype"), CASES)
EDGES = [1, 2, 16, 17, 127, 128, 129, 1023, 1024, 1025, 1153, 2048, 2049, 2100]


def draw(batch, heads, key_heads, queries, keys, head, dtype=BF16):
    """With the heads of a position side by side in memory, as a model has them."""
    random = np.random.default_rng(queries + keys)
    shapes = [(batch, queries, heads, head)] + [(batch, keys, key_heads, head)] * 2
    return [(2 * random.standard_normal(shape, np.float32)).astype(dtype).swapaxes(1, 2) for shape in shapes]


def in_f64(q, k, v, causal=False, window=None, rounded=lambda x: x):
    """The result and `lse`. `rounded` is applied where flash attention rounds to 16 bits."""
    q, k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    back = np.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None] - np.arange(k.shape[2])
    seen = (back >= 0) & (back < (window or np.inf)) | (not causal)
    scores = np.where(seen, q @ k.swapaxes(2, 3) / q.shape[3] ** 0.5, -np.inf)
    peak = scores.max(3, keepdims=True)
    weights = np.exp(scores - peak)
    total = weights.sum(3, keepdims=True)
    return rounded(rounded(weights) @ v / total), (np.log2(total) + peak / np.log(2))[..., 0]


def assert_accurate(q, k, v, device, **options):
    lse = np.empty(q.shape[:3], np.float32)
    out = attention.forward(q, k, v, None, lse, device=device, **options)
    exact, exact_lse = in_f64(q, k, v, **options)
    flash, _ = in_f64(q, k, v, **options, rounded=lambda x: x.astype(q.dtype).astype(np.float64))
    assert np.linalg.norm(out.astype(np.float64) - exact) <= 1.05 * np.linalg.norm(flash - exact)
    np.testing.assert_allclose(lse, exact_lse, atol=2e-4)
    return out


def assert_same_bits(found, expected, note=None):
    assert np.array_equal(found.view(np.uint16), expected.view(np.uint16)), note


def numbers(*values):
    return np.array(values, np.int32)


def among_nan(x, starts, length):
    """The one sequence of `x` in a row of a batch for each start."""
    batch = np.full((len(starts), x.shape[1], length, x.shape[3]), np.nan, x.dtype)
    for row, start in zip(batch, starts, strict=True):
        row[:, start : start + x.shape[2]] = x[0]
    return batch


def in_pages(k, v, size):
    """Shuffled pages with NaN in every spare slot, and a table whose last entry names no page."""
    count = -(-k.shape[2] // size)
    order = np.random.default_rng(size).permutation(count + 2)[:count].astype(np.int32)
    pools = [np.full((count + 2, size, k.shape[1], k.shape[3]), np.nan, k.dtype).swapaxes(1, 2) for _ in "kv"]
    for pool, x in zip(pools, (k, v), strict=True):
        pool[order] = among_nan(x, [0], count * size).reshape(x.shape[1], count, size, -1).swapaxes(0, 1)
    return *pools, np.append(order, np.int32(-1))[None]


@pytest.fixture
def use(monkeypatch):
    """Changes the tiling of the `mma` kernels, and has them take every call."""
    usual = portable.choose

    def use(**changes):
        # A large batch gets a kernel that can take several segments in turn.
        like = {"batch": 1024} if changes.get("is_split") is False else {}
        monkeypatch.setattr(
            portable, "choose", lambda given: usual(given._replace(**like))._replace(**changes)
        )
        portable.plan.cache_clear()

    yield use
    portable.plan.cache_clear()


@everywhere
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 1050}], ids=str)
@pytest.mark.parametrize("queries", [1, 5, 70])
def test_the_error_is_that_of_flash_attention(device, head, dtype, queries, options):
    assert_accurate(*draw(2, 6, 2, queries, 1100, head, dtype), device, **options)


@everywhere
@pytest.mark.parametrize("window", [None, 200])
def test_decode_steps_and_chunks_equal_the_prefill(device, head, dtype, window, use):
    q, k, v = draw(1, 2, 1, 2100, 2100, head, dtype)
    options = {"causal": True, "window": window, "device": device}
    whole = attention.forward(q, k, v, **options)
    for is_split in (False, True):
        use(is_split=is_split)
        for end in EDGES:
            for start in {max(0, end - queries) for queries in (1, 3, 16, 17, 130 if end == 1025 else 1)}:
                part = attention.forward(q[:, :, start:end], k[:, :, :end], v[:, :, :end], **options)
                assert_same_bits(part, whole[:, :, start:end], (start, end, is_split))


@everywhere
@pytest.mark.parametrize("causal", [False, True])
def test_padding_of_nan_changes_nothing(device, head, dtype, causal):
    length, starts = 1030, numbers(0, 5, 130)
    q, k, v = draw(1, 2, 1, length, length, head, dtype)
    alone = attention.forward(q, k, v, causal=causal, device=device)
    q, k, v = (among_nan(x, starts, length + 130) for x in (q, k, v))
    options = {"causal": causal, "key_start": starts, "key_end": starts + length, "device": device}
    whole = attention.forward(q, k, v, query_offset=0 if causal else None, **options)
    last = attention.forward(q[2:, :, -1:].repeat(3, 0), k, v, **options)
    for row, start in enumerate(starts):
        assert_same_bits(whole[row, :, start : start + length], alone[0])
        assert_same_bits(last[row, :, 0], alone[0, :, -1])
        assert not (causal and whole[row, :, :start].view(np.uint16).any())


@everywhere
@pytest.mark.parametrize("is_split", [False, True])
def test_a_cache_may_drop_its_oldest_keys(device, head, dtype, is_split, use):
    q, k, v = draw(1, 2, 1, 1200, 1200, head, dtype)
    options = {"causal": True, "window": 300, "device": device}
    whole = attention.forward(q, k, v, **options)
    use(is_split=is_split)
    for queries, first in [(1, 900), (40, numbers(850))]:
        k_left, v_left = (x[:, :, np.max(first) :] for x in (k, v))
        part = attention.forward(q[:, :, -queries:], k_left, v_left, first_position=first, **options)
        assert_same_bits(part, whole[:, :, -queries:])


@everywhere
@pytest.mark.parametrize("queries", [8, 200])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_query_is_reached_only_by_what_it_sees(device, head, dtype, queries, poison):
    q, k, v = draw(1, 2, 1, queries, 200, head, dtype)
    options = {"causal": True, "window": 60, "device": device}
    clean = attention.forward(q, k, v, **options)
    k[:, :, 198], v[:, :, [135, 198]] = poison, poison
    found = attention.forward(q, k, v, **options)
    positions = np.arange(200 - queries, 200)
    reached = (positions >= 135) & (positions < 195) | (positions >= 198)
    assert_same_bits(found[:, :, ~reached], clean[:, :, ~reached])
    assert not np.isfinite(found[:, :, reached].astype(np.float32)).any()


@everywhere
def test_heads_and_sequences_do_not_affect_each_other(device, head, dtype):
    q, k, v = draw(3, 6, 2, 20, 150, head, dtype)
    whole = attention.forward(q, k, v, causal=True, device=device)
    alone = attention.forward(q[2:, 4:5], k[2:, 1:], v[2:, 1:], causal=True, device=device)
    assert_same_bits(alone, whole[2:, 4:5])


@everywhere
@pytest.mark.parametrize("queries", [1, 40])
def test_any_strides(device, head, dtype, queries):
    q, k, v = draw(2, 2, 1, queries, 50, head, dtype)
    v[1] = v[0]
    expected = attention.forward(q, k, v, device=device)
    out = np.empty((*q.shape[:3], head + 1), dtype)[..., 1:]
    views = np.asfortranarray(q), k[:, :, ::-1].copy()[:, :, ::-1], np.broadcast_to(v[:1], v.shape)
    assert attention.forward(*views, out, device=device) is out
    assert_same_bits(out, expected)


def test_a_plan_is_reused_only_for_calls_that_it_fits():
    """All these have keys for two blocks, as the first call has."""
    q, k, v = draw(1, 2, 1, 1, 256, 24)
    for keys in (129, 130, 256):
        assert_accurate(q, k[:, :, :keys], v[:, :, :keys], "cpu", causal=True)
    refused = [
        ({"v": v[:, :, :255]}, "`v` has the shape"),
        ({"v": v.view(F16)}, "`v` holds float16"),
        ({"k": k.repeat(2, 0), "v": v.repeat(2, 0)}, "`k` has the shape"),
        ({"out": np.empty_like(k)}, "`out` has the shape"),
        ({"lse": np.empty((1, 2, 1))}, "`lse` holds float64"),
        ({"key_end": 257}, "from 0 to 256"),
    ]
    for changes, words in refused:
        with pytest.raises(vy.LaunchError, match=words):
            attention.forward(**{"q": q, "k": k, "v": v} | changes, causal=True, device="cpu")


def test_nothing_to_see_gives_zeros():
    q, k, v = draw(1, 2, 1, 3, 0, 24)
    lse = np.zeros((1, 2, 3), np.float32)
    assert not attention.forward(q, k, v, None, lse, device="cpu").view(np.uint16).any()
    assert (lse == np.inf).all()
    assert attention.forward(k, q[:, :1], q[:, :1], device="cpu").shape == (1, 1, 0, 24)


@pytest.mark.parametrize("queries", [2, 17])
def test_pages_and_a_small_head_on_the_reference(queries):
    """It also looks for races. Zeros at the end of a head change no bit."""
    q, k, v = draw(1, 2, 1, queries, 30, 8)
    *pools, table = in_pages(k, v, 7)
    options = {"causal": True, "window": 20, "scale": 0.25}
    found = attention.forward(q, *pools, page_table=table, key_end=30, device="reference", **options)
    wide = (np.pad(x, [(0, 0)] * 3 + [(0, 16)]) for x in (q, k, v))
    assert_same_bits(found, attention.forward(*wide, device="cpu", **options)[..., :8])


def test_a_cluster_that_shares_a_segment_has_no_race_and_the_same_bits(use):
    q, k, v = draw(1, 3, 1, 1, 200, 24)
    options = {"causal": True, "window": 150, "first_position": 70}
    expected = attention.forward(q, k, v, device="cpu", **options)
    use(file="decode_spread", slices=4)
    assert_same_bits(attention.forward(q, k, v, device="reference", **options), expected)


@pytest.mark.parametrize("head", [128, 256])
@pytest.mark.parametrize("queries", [1, 100])
def test_the_largest_kernels_fit_the_smallest_card_with_no_warning(head, queries):
    arrays = dict(zip("qkv", draw(1, 1, 1, queries, 1, head), strict=True))
    problem, _ = describe(arrays, Options(None, False, None, 0, None, None, 0, None), "sim:sm_86", None)
    tiling = portable.choose(problem)
    config = vy.DispatchConfig(constants=portable.constants(problem, 16, tiling))
    program = vy.load(Path(portable.__file__).with_name(f"{tiling.file}.vyre"))
    checked = check(program, config, "sm_86")
    assert checked.kernels["attention"].operations <= LARGE_KERNEL_OPERATIONS


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"q": np.zeros((2, 4, 8), BF16)}, "four axes"),
        ({"q": np.zeros((1, 2, 4, 8), np.float32)}, "does not support float32"),
        ({"q": np.zeros((1, 2, 4, 12), BF16)}, "head size of 12"),
        ({"q": np.zeros((1, 2, 4, 264), BF16)}, "head size of 264"),
        ({"k": np.zeros((1, 3, 4, 8), BF16)}, "2 heads and `k` has 3"),
        ({"k": None}, "`k` is a NoneType"),
        ({"v": np.zeros((1, 2, 5, 8), BF16)}, "`v` has the shape"),
        ({"v": np.zeros((1, 2, 4, 8), F16)}, "`v` holds float16"),
        ({"lse": np.zeros((1, 2, 4))}, "`lse` holds float64"),
        ({"scale": -1.0}, "above 0"),
        ({"scale": np.nan}, "above 0"),
        ({"window": 3}, "without `causal`"),
        ({"window": 0, "causal": True}, "`window` is 0"),
        ({"key_end": 5}, "from 0 to 4"),
        ({"key_end": [4]}, "an array of int32"),
        ({"key_start": np.zeros(1, np.int64)}, "convert it to int32"),
        ({"page_table": np.zeros((2, 3), np.int32)}, "`page_table` has the shape"),
        ({"device": "sim:sm_75"}, "sm_80 or later"),
    ],
)
def test_refusals(changes, words):
    arguments = {name: np.zeros((1, 2, 4, 8), BF16) for name in "qkv"} | {"device": "cpu"} | changes
    with pytest.raises(vy.VyreError, match=words):
        attention.forward(**arguments)


@gpu
@pytest.mark.parametrize(("head", "size"), [(128, 16), (64, 100)])
def test_pages_change_nothing(head, size):
    q, k, v = draw(1, 4, 2, 2100, 2100, head)
    whole = attention.forward(q, k, v, causal=True, device="cuda")
    *pools, table = in_pages(k, v, size)
    for start, end in [(0, 2100), (2099, 2100), (1023, 1024), (1020, 1025), (1500, 1600)]:
        options = {"causal": True, "page_table": table, "key_end": numbers(end), "device": "cuda"}
        assert_same_bits(attention.forward(q[:, :, start:end], *pools, **options), whole[:, :, start:end])


@gpu
@pytest.mark.parametrize("head", [8, 72, 192, 256])
def test_other_head_sizes(head):
    q, k, v = draw(1, 2, 1, 100, 1100, head)
    whole = assert_accurate(q, k, v, "cuda", causal=True)
    assert_same_bits(attention.forward(q[:, :, -1:], k, v, causal=True, device="cuda"), whole[:, :, -1:])


@gpu
@pytest.mark.parametrize(("head", "dtype"), [(64, F16), (128, BF16)])
@pytest.mark.parametrize("queries", [1, 1100])
def test_the_cpu_gives_the_bits_of_the_gpu(head, dtype, queries):
    arrays, card = draw(2, 4, 2, queries, 2100, head, dtype), vy.runtime.find_device("cuda").target.name
    on_gpu, on_cpu = (
        attention.forward(*arrays, causal=True, device=name) for name in ("cuda", f"cpu:{card}")
    )
    assert_same_bits(on_gpu, on_cpu)
