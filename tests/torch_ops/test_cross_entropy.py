"""`cross_entropy`."""

from functools import partial

import pytest
from torch_ops.layer_checks import (
    TYPES,
    assert_matches_f64,
    assert_same_bits,
    assert_same_on,
    normal,
    strided,
    torch,
    with_gradients,
)
from torch_ops.row_checks import (
    BACKENDS,
    INF,
    NAN,
    assert_replays,
    assert_same_in_every_tiling,
    on_the_reference,
)

import vyre_py as vy
from vyre_py.torch import cross_entropy, log_softmax

theirs = torch.nn.functional.cross_entropy
reductions = pytest.mark.parametrize("reduction", ["none", "sum", "mean"])


def targets(classes, *shape):
    """Every third is ignored."""
    target = torch.randint(classes, shape, generator=torch.Generator().manual_seed(classes))
    target.view(-1)[1::3] = -100
    return target


def loss(function, target, weight=None, **options):
    def of(x):
        given = target.to(x) if target.is_floating_point() else target.to(x.device)
        return function(x, given, weight if weight is None else weight.to(x), **options)

    return of


@reductions
@pytest.mark.parametrize("shape", [(7, 41), (41,), (2, 41, 3, 2)])
@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize(("weighted", "smoothing"), [(False, 0), (True, 0), (False, 0.1), (True, 0.3)])
def test_values_and_gradients(reduction, shape, probabilities, weighted, smoothing):
    x, weight = 3 * normal(*shape), normal(41).abs() if weighted else None
    target = normal(*shape, seed=1).abs() if probabilities else targets(41, *shape[:-1][:1], *shape[2:])
    options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}
    assert_matches_f64(loss(cross_entropy, target, **options), loss(theirs, target, **options), x, ulps=16)


def test_the_gradient_of_probabilities():
    assert_matches_f64(cross_entropy, theirs, normal(3, 9), normal(3, 9, seed=1).softmax(1))


@pytest.mark.parametrize("dtype", TYPES)
def test_a_loss_is_the_negated_log_softmax(dtype):
    x, target = 4 * normal(5, 70, dtype=dtype), torch.tensor([0, 69, 3, 3, 40])
    with on_the_reference():
        fused = with_gradients(loss(cross_entropy, target, reduction="none"), x)
        composed = with_gradients(lambda x: -log_softmax(x, 1)[range(5), target], x)
    count = 1 if dtype.itemsize == 2 else 2  # The fused gradient skips a rounding to 16 bits.
    assert_same_bits(fused[:count], composed[:count])


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_neither_ignored_rows_nor_order_change_a_bit(reduction):
    x, target = normal(300, 20), targets(20, 300)
    kept = (target >= 0).nonzero()[:, 0].flip(0)
    x[target < 0] = NAN
    whole, dx = with_gradients(loss(cross_entropy, strided(target), reduction=reduction), strided(x))
    part = with_gradients(loss(cross_entropy, target[kept], reduction=reduction), x[kept])
    assert_same_bits([whole, dx[kept]], part)
    assert not dx[target < 0].any()


@reductions
def test_special_values_and_nothing_to_count(reduction):
    x = torch.tensor([[0, -INF, 1], [0, -INF, 1], [INF, 0, 0]])
    for rows, target in ((1, [0]), (2, [0, 1]), (3, [0, 0, 1]), (2, [-100, -100]), (0, [])):
        found, expected = (
            with_gradients(loss(f, torch.tensor(target, dtype=torch.int64), reduction=reduction), x[:rows])
            for f in (cross_entropy, theirs)
        )
        torch.testing.assert_close(found, expected, equal_nan=True)


def test_every_tiling_has_no_race_and_the_same_bits():
    assert_same_in_every_tiling(loss(cross_entropy, torch.tensor([0, -100, 1100, 555])), normal(4, 1101))


def test_autocast_meta_and_vmap():
    x, target = normal(4, 9, dtype=torch.bfloat16), targets(9, 4)
    expected = with_gradients(lambda x: cross_entropy(x.float(), target), x)
    with on_the_reference(), torch.autocast("cpu"):
        assert_same_bits(with_gradients(loss(cross_entropy, target), x), expected)
    assert cross_entropy(x.to("meta"), target.to("meta"), reduction="none").shape == (4,)
    each = torch.vmap(torch.func.grad(partial(cross_entropy, reduction="sum")))(x.float(), target)
    assert_same_bits([each], [torch.func.grad(cross_entropy)(x.float(), target, reduction="sum")])


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_compiled(device, backend):
    compiled = torch.compile(cross_entropy, fullgraph=True, dynamic=True, backend=backend)
    for rows, classes in ((3, 10), (4, 21)):
        x, target = normal(rows, classes), targets(classes, rows)
        found = with_gradients(loss(compiled, target), x.to(device))
        assert_same_bits(found, with_gradients(loss(cross_entropy, target), x))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ([0, 3], {}, "the target 3 for 3 classes"),
        ([-1, 0], {"weight": torch.ones(3)}, "the target -1"),
        ([0], {}, r"target of shape \(1,\)"),
        ([0.0, 1.0], {}, r"target of shape \(2,\)"),
        ([True, False], {}, "torch.bool"),
        ([0, 1], {"reduction": "max"}, "max"),
        ([0, 1], {"label_smoothing": 2}, "label_smoothing"),
        ([0, 1], {"weight": torch.ones(2)}, "weight of shape"),
        ([0, 1], {"weight": torch.ones(3, requires_grad=True)}, "gradient for `weight`"),
    ],
)
def test_what_is_refused(target, options, message):
    with pytest.raises(vy.LaunchError, match=message):
        cross_entropy(normal(2, 3), torch.tensor(target), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES)
def test_a_gpu_has_the_bits_of_the_cpu(dtype):
    for shape in ((9000, 5), (70, 128), (33, 1001), (5, 8192), (3, 50257), (3, 151936)):
        for reduction in ("none", "mean"):
            function = loss(cross_entropy, targets(shape[1], shape[0]), reduction=reduction)
            assert_same_on("cuda", function, 5 * normal(*shape, dtype=dtype))


@pytest.mark.gpu
@reductions
def test_the_composed_forms_on_a_gpu(reduction):
    for target in (targets(99, 4, 7), normal(4, 99, 7).abs()):
        function = loss(cross_entropy, target, normal(99).abs(), reduction=reduction, label_smoothing=0.1)
        assert_same_on("cuda", function, normal(4, 99, 7, seed=1))


@pytest.mark.gpu
def test_a_target_out_of_range_on_a_gpu():
    function = loss(cross_entropy, torch.tensor([-1, 2, 5, 1 << 40]), reduction="none")
    losses, dx = with_gradients(function, normal(4, 5).cuda())
    assert losses.isnan().tolist() == dx.isnan().all(1).tolist() == [True, False, True, True]


@pytest.mark.gpu
def test_a_graph_of_both_passes():
    def step(x, target):
        result = cross_entropy(x := x.detach().requires_grad_(), target)
        return [result.detach(), *torch.autograd.grad(result, x)]

    assert_replays(step, normal(8, 300), targets(300, 8))


@pytest.mark.gpu
def test_over_two_billion_elements():
    x = torch.zeros(16800, 128256, dtype=torch.bfloat16, device="cuda")
    target = targets(128256, 16800)
    x[-3:] = last = normal(3, 128256, dtype=x.dtype)
    found = torch.func.grad(loss(cross_entropy, target, reduction="sum"))(x)[-3:]
    assert_same_bits([found], [torch.func.grad(loss(cross_entropy, target[-3:], reduction="sum"))(last)])
