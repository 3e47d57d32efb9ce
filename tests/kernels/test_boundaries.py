"""The contracts of attention and of the GEMM, on both sides of each place where the host changes kernels.

The places are found by asking the code that chooses, so they follow the tables and the card. Each test also
sees which kernels were launched, and fails if both sides ran the same.
"""

import itertools
from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest

import vyre_py as vy
from vyre_py.kernels import attention, gemm
from vyre_py.kernels.attention import hopper, portable
from vyre_py.kernels.attention.problem import Options, describe
from vyre_py.kernels.gemm import fp8, launch, tilings

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
DEVICE = "cuda"
BF16, F32 = torch.bfloat16, torch.float32
ROWS = [m for m in range(1, 4097) if m % 8 < 2]
"""Both sides of each size at which a product needs another tile."""
WIDTHS = range(8, 4097, 8)


class Run(NamedTuple):
    result: object
    kernels: list


def run(function, *arguments, **options):
    launched, call = [], vy.Kernel.__call__

    def record(kernel, *arguments, **options):
        call(kernel, *arguments, **options)
        launched.append(kernel)  # unless it refused the arrays

    with mock.patch.object(vy.Kernel, "__call__", record):
        return Run(function(*arguments, **options), launched)


def normal(*shape, type=BF16):
    generator = torch.Generator(DEVICE).manual_seed(sum(shape))
    return torch.randn(shape, device=DEVICE, generator=generator).to(type)


def shifted(x):
    """A copy that starts one element after an aligned address."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def assert_same_bits(found, expected, note=None):
    assert found.isfinite().all(), note
    assert torch.equal(found.contiguous().view(torch.uint8), expected.contiguous().view(torch.uint8)), note


def changes(choice, sizes):
    """Neighbouring sizes with different choices. Each pair of choices comes once."""
    pairs = itertools.pairwise((size, choice(size)) for size in sizes)
    found = {}
    for (below, first), (above, second) in pairs:
        if first != second:
            found.setdefault((first, second), (below, above))
    assert found, "one kernel takes every size"
    return list(found.values())


def assert_agree_across(choice, sizes, compute, common):
    """`compute(size)` launches. `common(result, size)` is the part of a result that `size` also has."""
    for below, above in changes(choice, sizes):
        small, large = run(compute, below), run(compute, above)
        assert small.kernels != large.kernels, (below, above)
        assert_same_bits(common(large.result, below), small.result, (below, above))


def needs_hopper():
    if not vy.runtime.find_device(DEVICE).target.has_hopper_instructions:
        pytest.skip("needs a Hopper GPU")


def attend(q, k, v, **options):
    """The result and `lse`, side by side."""
    lse = q.new_empty(q.shape[:3], dtype=F32)
    out = attention.forward(q, k, v, lse=lse, causal=True, **options)
    return torch.cat([out.float(), lse[..., None]], 3)


def attention_choice(q, k, v):
    problem, _ = describe(
        {"q": q, "k": k, "v": v}, Options(None, True, None, 0, None, None, 0, None), DEVICE, None
    )
    return hopper.choose(problem) if hopper.is_fastest(problem) else portable.choose(problem)


@pytest.mark.parametrize("head", [64, 128])
def test_attention_across_numbers_of_queries(head):
    """From the decode kernels to the portable one, and on to each of Hopper's."""
    q = normal(1, 32, 2100, head)
    for keys in (1000, 2100):
        k, v = normal(2, 1, 8, keys, head)
        assert_agree_across(
            lambda queries, k=k, v=v: attention_choice(q[:, :, -queries:], k, v),
            range(1, keys + 1),
            lambda queries, k=k, v=v: attend(q[:, :, -queries:], k, v),
            lambda result, queries: result[:, :, -queries:],
        )


@pytest.mark.parametrize("head", [64, 128])
def test_attention_across_batch_sizes(head):
    """A small batch has too few workgroups, and shares out each sequence's keys."""
    k, v = normal(2, 200, 2, 2100, head)
    for queries in (1, 9, 70):
        q = normal(200, 8, queries, head)
        assert_agree_across(
            lambda batch, q=q: attention_choice(q[:batch], k[:batch], v[:batch]),
            range(1, 201),
            lambda batch, q=q: attend(q[:batch], k[:batch], v[:batch]),
            lambda result, batch: result[:batch],
        )


@pytest.mark.parametrize("head", [64, 128])
def test_attention_across_blocks_and_segments(head):
    """Each step of a generation, with the kernels that it gets by default, equals the prefill."""
    q, (k, v) = normal(1, 32, 3100, head), normal(2, 1, 8, 3100, head)
    for window in (None, 1000):
        prefill, kernels = run(attend, q, k, v, window=window), {}
        for end in {edge + past for edge in range(0, 3100, 128) for past in (-1, 0, 1) if edge + past > 0}:
            step = run(attend, q[:, :, end - 1 : end], k[:, :, :end], v[:, :, :end], window=window)
            assert_same_bits(step.result, prefill.result[:, :, end - 1 : end], (window, end))
            kernels[end] = step.kernels
        assert prefill.kernels != kernels[1024] != kernels[1025] != prefill.kernels


@pytest.mark.parametrize("head", [24, 72])
def test_attention_across_numbers_of_heads_in_a_group(head):
    """Each sequence has its own span, and the last is empty."""
    q, (k, v) = normal(3, 40, 1, head), normal(2, 3, 1, 1300, head)
    starts, ends = torch.tensor([[0, 131, 7], [1300, 1200, 7]], dtype=torch.int32, device=DEVICE)
    for x in (k, v):
        x[1, :, :131], x[1, :, 1200:], x[2] = torch.nan, torch.inf, torch.nan
    assert_agree_across(
        lambda heads: attention_choice(q[:, :heads], k, v),
        range(1, 41),
        lambda heads: attention.forward(q[:, :heads], k, v, key_start=starts, key_end=ends),
        lambda out, heads: out[:, :heads],
    )


def misalign(q, k, v):
    return (q, shifted(k), v), {}


def page(q, k, v):
    """Pages of 50 slots, in descending order."""
    pools = (x[0].unflatten(1, (-1, 50)).transpose(0, 1).flip(0) for x in (k, v))
    table = torch.arange(k.shape[2] // 50, dtype=torch.int32, device=DEVICE).flip(0)
    return (q, *pools), {"page_table": table[None]}


def drop_keys(q, k, v):
    return (q, k[:, :, 77:], v[:, :, 77:]), {"first_position": 77}


def widen(q, k, v):
    return [torch.nn.functional.pad(x, (0, 8)) for x in (q, k, v)], {}


@pytest.mark.parametrize("change", [misalign, page, drop_keys, widen], ids=lambda change: change.__name__)
def test_attention_where_an_argument_rules_a_kernel_out(change):
    needs_hopper()
    k, v = normal(2, 1, 8, 1100, 128)
    for queries in (1, 300):
        q, options = normal(1, 32, queries, 128), {"window": 700, "scale": 0.1}
        arrays, more = change(q, k, v)
        usual, changed = run(attend, q, k, v, **options), run(attend, *arrays, **options, **more)
        # A decode step takes `first_position` as an argument like any other.
        assert usual.kernels != changed.kernels or (change, queries) == (drop_keys, 1)
        assert_same_bits(changed.result[..., [*range(128), -1]], usual.result, queries)


@pytest.mark.parametrize("head", [64, 128])
@pytest.mark.parametrize("change", [misalign, widen], ids=lambda change: change.__name__)
def test_attention_gradients_where_an_argument_rules_a_kernel_out(change, head):
    needs_hopper()
    (dout, q), (k, v) = normal(2, 2, 4, 300, head), normal(2, 2, 2, 400, head)
    lse, options = q.new_empty(q.shape[:3], dtype=F32), {"causal": True, "scale": 0.1}
    out = attention.forward(q, k, v, lse=lse, **options)
    usual = run(attention.backward, dout, q, k, v, out, lse, **options)
    (dout, out, _), _ = change(dout, out, out)
    changed = run(attention.backward, dout, *change(q, k, v)[0], out, lse, **options)
    assert set(usual.kernels).isdisjoint(changed.kernels)
    for found, expected in zip(changed.result, usual.result, strict=True):
        assert_same_bits(found[..., :head], expected)


class Chosen(Exception):
    """Ends a call once its kernel is chosen, before that is compiled."""


def gemm_choice(compute, size):
    def stop(product, variant, device):
        raise Chosen(launch.choose_tiling(product, variant, tilings.machine(device)), variant)

    launch.forget_plans()
    with mock.patch.object(launch, "planned", stop), pytest.raises(Chosen) as chosen:
        compute(size)
    return chosen.value.args


def assert_products_agree(sizes, compute, common):
    assert_agree_across(partial(gemm_choice, compute), sizes, compute, common)


def weight_product(x, w, **options):
    """With f32 results, which hide no difference between sums."""
    out = x.new_empty((*x.shape[:-1], w.shape[-2]), dtype=F32)
    return gemm.forward(x, w, out=out, transposed=True, tensor_cores=True, **options)


TYPES = pytest.mark.parametrize("type", [BF16, F32], ids=str)


@TYPES
def test_products_across_numbers_of_rows(type):
    """Of a weight as PyTorch stores it, with one segment and with several."""
    x = normal(4096, 8192, type=type)
    for n, k in [(4096, 1024), (512, 8192)]:
        w = normal(n, k, type=type)
        assert_products_agree(ROWS, lambda m, w=w, k=k: weight_product(x[:m, :k], w), lambda y, m: y[:m])


@TYPES
def test_products_across_widths(type):
    """Aligned widths, and then each width around some of them."""
    x, w = normal(1000, 4608, type=type), normal(4096, 4608, type=type)
    for m, widths in [(20, WIDTHS), (1000, WIDTHS), (1000, range(255, 259))]:
        assert_products_agree(
            widths, lambda n, m=m: weight_product(x[:m], w[:n], any_width=True), lambda y, n: y[:, :n]
        )


@TYPES
def test_weight_gradients_across_widths(type):
    x, dy = normal(4200, 1024, type=type), normal(4200, 4096, type=type)

    def gradient(n):
        dw = x.new_ones((1024, n), dtype=F32)
        return gemm.backward_dw(x, dy[:, :n], dw, tensor_cores=True, any_width=True)

    assert_products_agree(range(512, 4097, 64), gradient, lambda dw, n: dw[:, :n])


@TYPES
def test_products_across_batch_sizes(type):
    """From one product to two, and on as the batch fills the GPU."""
    x, w = normal(70, 256, 200, type=type), normal(70, 256, 200, type=type).flip(0)
    assert_products_agree(
        range(1, 71), lambda count: weight_product(x[:count], w[:count]), lambda y, count: y[:count]
    )


@TYPES
def test_products_where_one_array_is_not_aligned(type):
    arrays = {
        "x": normal(300, 520, type=type),
        "w": normal(264, 520, type=type),
        "out": normal(300, 264, type=F32),
    }
    product = partial(run, gemm.forward, transposed=True, tensor_cores=True)
    usual = product(**arrays)
    for name, array in arrays.items():
        changed = product(
            **arrays | {"out": torch.zeros_like(usual.result), name: shifted(array * (name != "out"))}
        )
        assert changed.kernels != usual.kernels, name
        assert_same_bits(changed.result, usual.result, name)


@pytest.mark.parametrize("pieces", [1, 8])
def test_fp8_products_across_numbers_of_rows_and_widths(pieces):
    needs_hopper()
    x, w = normal(2, 4096, 1024, type=torch.float8_e4m3fn)
    x_scale, w_scale = normal(2, 4096, pieces, type=F32)

    def product(m, n):
        return gemm.scaled_mm(x[:m], w[:n], x_scale[:m], w_scale[:n], transposed=True, out_dtype="f32")

    def choice(m, n):
        fp8.plans.clear()
        with mock.patch.object(fp8, "kernel", side_effect=Chosen) as kernel, pytest.raises(Chosen):
            product(m, n)
        return kernel.call_args.args

    assert_agree_across(partial(choice, n=4096), ROWS, partial(product, n=4096), lambda y, m: y[:m])
    assert_agree_across(partial(choice, 1000), WIDTHS, partial(product, 1000), lambda y, n: y[:, :n])
