"""The layers' operators under PyTorch's compiler, transforms and CUDA graphs, all in one small block."""

from functools import partial

import pytest
from torch_ops.layer_checks import assert_same_bits, normal, torch, with_gradients

import vyre_py.torch as vt
from vyre_py import LaunchError
from vyre_py.torch.ops.pointwise import pointwise
from vyre_py.torch.ops.sums import row_sum

WIDTH = 24
FREQUENCIES = vt.rope_frequencies(WIDTH, 1e4)


def block(tokens, frequencies, table, weight, gain, bias):
    """No value but `x` is used twice, and two terms sum alike in either order."""
    x = vt.embedding(tokens, table, 0)
    q, k = vt.rms_norm(x, [WIDTH], weight), vt.layer_norm(x, [WIDTH], gain, bias)
    q, k = vt.rope(q[:, None], k[:, None], *vt.rope_tables(tokens, frequencies))
    return row_sum(pointwise("tanh", vt.silu_gate(q, k)))


def inputs(batch=2, length=3, device="cpu"):
    tokens = torch.arange(batch * length).view(batch, length) % 5
    parameters = normal(5, WIDTH), *normal(3, WIDTH)
    return [x.to(device) for x in (tokens, FREQUENCIES, *parameters)]


def results(function, arguments):
    return with_gradients(partial(function, *arguments[:2]), *arguments[2:])


@pytest.mark.parametrize(
    ("device", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_one_graph_serves_every_shape(device, backend):
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    assert_same_bits(results(compiled, inputs(2, 4, device)), results(block, inputs(2, 4)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_bits(results(compiled, inputs(7, 90, device)), results(block, inputs(7, 90)))


def test_frequencies_are_a_constant_of_a_graph():
    compiled = torch.compile(vt.rope_frequencies, fullgraph=True, dynamic=True, backend="eager")
    assert torch.equal(compiled(WIDTH, 1e4), FREQUENCIES)
    assert compiled(4, 16.0).tolist() == [1, 0.25]


def test_meta_tensors():
    found, expected = results(block, inputs(device="meta")), results(block, inputs())
    assert [(x.shape, x.dtype, x.is_meta) for x in found] == [(x.shape, x.dtype, True) for x in expected]


def test_gradients_of_each_sample():
    tokens, frequencies, *parameters = inputs(3)

    def gradients(tokens):
        return torch.func.grad(lambda p: block(tokens[None], frequencies, *p).sum())(parameters)

    expected = map(torch.stack, zip(*map(gradients, tokens), strict=True))
    assert_same_bits(torch.func.vmap(gradients)(tokens), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autocast(device):
    x, w = normal(3, WIDTH, dtype=torch.bfloat16).to(device), normal(WIDTH).to(device)
    widened = [
        lambda x: vt.rms_norm(x, [WIDTH], w),
        lambda x: vt.layer_norm(x, [WIDTH], w, w),
        partial(pointwise, "exp"),
    ]
    with torch.autocast(device, torch.bfloat16):
        found = [function(x) for function in widened]
        assert vt.silu_gate(x, x).dtype == torch.bfloat16
    assert_same_bits(found, [function(x.float()) for function in widened])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: vt.rms_norm(x, [WIDTH], x[0]),
        lambda x: vt.silu_gate(x, x),
        lambda x: vt.embedding(torch.arange(2), x),
    ],
)
def test_missing_derivatives_are_refused(function):
    x = normal(3, WIDTH).requires_grad_()
    (dx,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
    with pytest.raises(LaunchError, match="second derivatives"):
        dx.sum().backward()
    with pytest.raises(LaunchError, match="forward-mode derivatives"):
        torch.func.jvp(function, (x,), (x,))


@pytest.mark.gpu
def test_a_cuda_graph_replays_both_passes():
    tokens, frequencies, *parameters = inputs(7, 90, "cuda")

    def step():
        leaves = [p.detach().requires_grad_() for p in parameters]
        y = block(tokens, frequencies, *leaves)
        return y.detach(), *torch.autograd.grad(y, leaves, y)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step()
    tokens.clamp_(max=2)
    graph.replay()
    assert_same_bits(found, step())


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    rows, width = (1 << 20) + 2, 2048
    last = normal(2, width, dtype=torch.bfloat16).cuda()
    x, one = last.new_zeros(rows, width), last.new_ones(1, 1, width)
    x[-2:] = last

    def turn(x):
        return vt.rope(x[:, None, None], x[:, None, None][:, :0], one, one)[0]

    for function in (
        lambda x: vt.layer_norm(x, [width], last[0]),
        lambda x: vt.silu_gate(x, x),
        row_sum,
        turn,
    ):

        def ends(x, function=function):
            y = function(x := x.detach().requires_grad_())
            return [each[-2:].clone() for each in (y.detach(), *torch.autograd.grad(y, x, y))]

        assert_same_bits(ends(x), ends(last))
    y = vt.embedding(torch.tensor([rows - 2, rows - 1], device="cuda"), x.requires_grad_())
    assert_same_bits([torch.autograd.grad(y, x, y)[0][-2:]], [last])
