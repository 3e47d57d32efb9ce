import copy
import pickle
import subprocess
import sys
import weakref
from collections import OrderedDict
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

import vyre_py as vy
from vyre_py.kernels import gemm

torch = pytest.importorskip("torch")
F, func, forward_ad = torch.nn.functional, torch.func, torch.autograd.forward_ad

from vyre_py.torch import Linear, linear  # noqa: E402


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    return request.param


def leaves(where, type, *shapes):
    """Small whole numbers, whose sums are exact in any order."""
    torch.manual_seed(0)
    return [torch.randint(-2, 3, shape).to(where, type).requires_grad_() for shape in shapes]


def results(function, x, w, bias):
    y = function(x, w, bias)
    return [y, *torch.autograd.grad(y, (x, w, bias), y.detach().sign())]


def assert_all_equal(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("type", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("batch", [(2, 3), (), (0,)])
def test_values_and_gradients_are_those_of_pytorch(where, type, batch):
    inputs = leaves(where, type, (*batch, 16), (8, 16), (8,))
    assert_all_equal(results(linear, *inputs), results(torch.nn.functional.linear, *inputs))


def test_second_derivatives(where):
    x, w = leaves(where, torch.float32, (4, 16), (8, 16))

    def curvature(function):
        gradients = torch.autograd.grad(function(x, w).square().sum(), (x, w), create_graph=True)
        return torch.autograd.grad(sum(gradient.sum() for gradient in gradients), (x, w))

    assert_all_equal(curvature(linear), curvature(torch.nn.functional.linear))


def test_a_row_does_not_depend_on_its_batch(where):
    layer, x = Linear(72, 8, bias=False, device=where), torch.randn(72, 40, device=where).T
    assert torch.equal(layer(x)[7], layer(x[7]))


def test_the_state_is_that_of_torch_linear():
    theirs, ours = torch.nn.Linear(16, 8), Linear(16, 8)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(4, 16)
    torch.testing.assert_close(ours(x), theirs(x))


def test_autocast(where):
    x, w = leaves(where, torch.float32, (4, 16), (8, 16))
    with torch.autocast(where, torch.bfloat16):
        assert_all_equal([linear(x, w)], [torch.nn.functional.linear(x, w)])


def test_it_compiles_into_one_graph(where):
    inputs = leaves(where, torch.float32, (2, 3, 16), (8, 16), (8,))
    compiled = torch.compile(linear, fullgraph=True, backend="inductor" if where == "cuda" else "aot_eager")
    assert_all_equal(results(compiled, *inputs), results(torch.nn.functional.linear, *inputs))


@pytest.mark.gpu
def test_it_replays_in_a_cuda_graph():
    layer = torch.cuda.make_graphed_callables(
        Linear(16, 8, device="cuda"), tuple(leaves("cuda", torch.float32, (4, 16)))
    )
    (x,) = leaves("cuda", torch.float32, (4, 16))
    x = (x + 1).detach().requires_grad_()
    expected = results(linear, x, layer.weight, layer.bias)
    assert_all_equal(results(lambda x, *_: layer(x), x, layer.weight, layer.bias), expected)


def test_a_wrong_shape_is_refused():
    with pytest.raises(vy.LaunchError, match="does not fit a weight"):
        linear(torch.zeros(2, 3), torch.zeros(3, 4))


def test_the_example_trains_to_identical_bits():
    example = Path(__file__).parent.parent / "examples" / "train_twice.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert "identical bits" in done.stdout, done.stderr


def test_a_sum_long_enough_to_be_split(where):
    inputs = leaves(where, torch.float32, (2, 1032), (8, 1032), (8,))
    assert_all_equal(results(linear, *inputs), results(torch.nn.functional.linear, *inputs))


def test_the_tangent_of_a_known_product(where):
    w, x, tangent = (torch.tensor([row], device=where) for row in ([2.0, 3.0], [5.0, 7.0], [1.0, 0.0]))
    y, dy = torch.func.jvp(lambda x: linear(x, w), (x,), (tangent,))
    assert (y.tolist(), dy.tolist()) == ([[31]], [[2]])


def squared(f):
    return lambda *inputs: f(*inputs).square().sum()


def dual_tangents(f, *inputs):
    """With a tangent for each input in turn."""
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(tensor, tensor + 1) for tensor in inputs]
        results = [f(*inputs[:k], duals[k], *inputs[k + 1 :]) for k in range(3)]
        return [forward_ad.unpack_dual(y).tangent for y in [*results, f(*duals)]]


def stacked(*tensors):
    return [torch.stack([tensor, tensor + 1], -1) for tensor in tensors]


ALL = (0, 1, 2)
compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
TRANSFORMS = {
    "grad": lambda f, *a: func.grad(squared(f), ALL)(*a),
    "vjp": lambda f, *a: func.vjp(f, *a)[1](f(*a)),
    "jvp": lambda f, *a: func.jvp(f, a, a),
    "dual tensors": dual_tangents,
    "jacrev": lambda f, *a: func.jacrev(f, ALL)(*a),
    "jacfwd": lambda f, *a: func.jacfwd(f, ALL)(*a),
    "hessian": lambda f, *a: func.hessian(squared(f), (0, 2))(*a),
    "jvp of grad": lambda f, *a: func.jvp(func.grad(squared(f), ALL), a, a),
    "jvp of jvp": lambda f, *a: func.jvp(lambda *b: func.jvp(f, b, a)[1], a, a),
    "grad of jvp": lambda f, *a: func.grad(lambda *b: func.jvp(f, b, a)[1].sum(), (0, 1))(*a),
    "grad of grad": lambda f, *a: func.grad(lambda *b: func.grad(squared(f), 1)(*b).sum(), ALL)(*a),
    "vmap of x": lambda f, x, *a: func.vmap(f, (-1, None, None))(*stacked(x), *a),
    "vmap of all": lambda f, *a: func.vmap(f, -1)(*stacked(*a)),
    "vmap of none": lambda f, *a: func.vmap(f)(*(tensor[None][:0] for tensor in a)),
    "per-sample gradients": lambda f, *a: func.vmap(func.grad(squared(f), (1, 2)), (0, None, None))(*a),
    "functionalize": lambda f, *a: func.functionalize(lambda *b: f(*b).add_(1))(*a),
    "linearize": lambda f, *a: func.linearize(f, *a)[1](*a),
    "vectorized jacobian": lambda f, *a: torch.autograd.functional.jacobian(f, a, vectorize=True),
    "compiled grad": lambda f, *a: compiled(func.grad(squared(f), ALL))(*a),
    "compiled jvp": lambda f, *a: compiled(lambda *b: func.jvp(f, b, b))(*a),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Attempted to insert")
def test_transforms_give_what_they_do_for_pytorch(where, name):
    inputs = [tensor.detach() for tensor in leaves(where, torch.float32, (2, 1, 4), (4, 4), (4,))]
    assert_all_equal([TRANSFORMS[name](linear, *inputs)], [TRANSFORMS[name](F.linear, *inputs)])


@pytest.mark.parametrize("trace", ["export", "jit", "fx", "make_fx"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_traced_layer_computes_for_other_inputs(trace):
    from torch.fx.experimental.proxy_tensor import make_fx

    layer = Linear(4, 4)
    model = torch.nn.Sequential(OrderedDict(linear1=layer))
    example, x, layer.weight.data, layer.bias.data = leaves(
        "cpu", torch.float32, (2, 4), (2, 4), (4, 4), (4,)
    )
    traced = {
        "export": lambda: torch.export.export(model, (example,)).module(),
        "jit": lambda: torch.jit.trace(model, example, check_trace=False),
        "fx": lambda: torch.fx.symbolic_trace(model),
        "make_fx": lambda: make_fx(model)(example),
    }[trace]()
    found, expected = traced(x), F.linear(x, layer.weight, layer.bias)
    assert_all_equal(*([y, *torch.autograd.grad(y.square().sum(), x)] for y in (found, expected)))


def test_autocast_leaves_f64_alone(where):
    x, w = (torch.tensor([[value]], dtype=torch.float64, device=where) for value in (257, 1))
    with torch.autocast(where, torch.bfloat16):
        y = linear(x, w)
        with pytest.raises(vy.LaunchError, match=r"torch\.float64, torch\.bfloat16"):
            linear(x, w.float())
    assert (y.dtype, y.item()) == (torch.float64, 257)


@pytest.mark.parametrize("type", [torch.float64, torch.complex64, torch.complex128])
def test_other_types_and_their_gradients(where, type):
    inputs = leaves(where, type, (17, 19), (18, 19), (18,))
    if type.is_complex:
        inputs = [(t + 1j * t.flip(0)).detach().conj().requires_grad_() for t in inputs]
    found, expected = (f(*inputs) for f in (linear, F.linear))
    assert_all_equal(*([y, *torch.autograd.grad(y, inputs, y.detach())] for y in (found, expected)))


def test_f64_keeps_its_precision_and_its_edges(where):
    x = torch.tensor([[1, 2**-50], [torch.inf, torch.nan]], dtype=torch.float64, device=where)
    assert linear(x, torch.ones_like(x))[0].tolist() == [1 + 2**-50] * 2


def test_integers():
    assert linear(torch.tensor([[2**40, 1]]), torch.tensor([[3, 1]])).tolist() == [[3 * 2**40 + 1]]


@pytest.mark.parametrize(
    "shapes",
    [
        *[((3, 4), (4, 4), bias) for bias in [(), (1,), (1, 4), (3, 1), (3, 4)]],
        ((2, 3, 4), (4, 4), (2, 1, 4)),
        ((2, 3, 4), (4,), ()),
        ((4,), (4,), ()),
        ((4,), (4,)),
        ((2, 3, 0), (4, 0), (4,)),
        ((2, 3, 4), (0, 4), (0,)),
    ],
    ids=str,
)
def test_other_shapes_and_their_gradients(where, shapes):
    x, w, *bias = inputs = leaves(where, torch.float32, *shapes)
    found, expected = linear(*inputs), sum(bias, x @ w.t())
    assert_all_equal(*([y, *torch.autograd.grad(y, inputs, y.detach())] for y in (found, expected)))


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
def test_other_layouts(where):
    x, w, bias = (tensor.detach() for tensor in leaves(where, torch.float32, (3, 4), (4, 4), (4,)))
    expected = F.linear(x, w, bias)
    for convert in (torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, lambda t: torch._neg_view(-t)):
        assert_all_equal([linear(convert(x), w, bias), linear(x, convert(w), bias)], [expected] * 2)
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor([x[:1], x[1:]], layout=layout)
        y = linear(nested, w, bias)
        assert y.layout == layout
        assert_all_equal((y + nested).unbind(), (expected + x).split([1, 2]))


def test_a_subclass_stays_one():
    class Tagged(torch.Tensor):
        pass

    y = linear(torch.ones(1, 4).as_subclass(Tagged), torch.ones(4, 4))
    assert type(y) is Tagged and y.tolist() == [[4] * 4]


def test_the_result_and_what_no_gradient_needs_may_be_overwritten(where):
    def gradient(function):
        x, w = leaves(where, torch.float32, (2, 3, 4), (4, 4))
        hidden = x + 1
        y = function(hidden, w.detach()).relu_()
        hidden.zero_()
        return torch.autograd.grad(y.sum(), x)

    assert_all_equal(gradient(linear), gradient(F.linear))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(2, 4), torch.zeros(3, 4), torch.zeros(2)), "does not fit a result"),
        ((torch.zeros(2, 4), torch.zeros(3, 4), torch.zeros(5, 2, 3)), "does not fit a result"),
        ((torch.zeros(2, 4), torch.zeros(1, 3, 4)), "does not fit a weight"),
        ((torch.zeros(2, 4), torch.zeros(3, 4).half()), "torch.float32, torch.float16"),
        (([[1.0]], torch.zeros(1, 1)), "list, Tensor"),
    ],
)
def test_what_pytorch_refuses_too(arguments, message):
    with pytest.raises((RuntimeError, TypeError)):
        F.linear(*arguments)
    with pytest.raises(vy.LaunchError, match=message):
        linear(*arguments)


def test_the_meta_device(where):
    layer, x = Linear(4, 8, device="meta"), torch.zeros(2, 3, 4, device="meta")
    y = layer(x)
    y.sum().backward()
    assert (y.is_meta, y.shape, layer.weight.grad.shape) == (True, (2, 3, 8), (8, 4))
    real = Linear(4, 8, device=where)
    for mixed in (
        lambda: layer(torch.zeros(2, 4, device=where)),
        lambda: real(x),
        lambda: linear(real.weight, real.weight, layer.bias),
    ):
        with pytest.raises(vy.LaunchError, match=r"are on \S+ and meta"):
            mixed()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.filterwarnings("ignore:.*prototype")
def test_it_runs_in_a_transformer_that_pytorch_would_fuse(where, padded):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True, device=where)
    theirs = torch.nn.TransformerEncoder(layer, 1).eval()
    ours = copy.deepcopy(theirs)
    ours.layers[0].linear1 = Linear(4, 4, device=where)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 4, device=where)
    mask = torch.tensor([[False, False, True], [False] * 3], device=where) if padded else None
    with torch.no_grad(), mock.patch.object(gemm, "forward", wraps=gemm.forward) as forward:
        torch.testing.assert_close(ours(x, src_key_padding_mask=mask), theirs(x, src_key_padding_mask=mask))
    assert forward.called


def test_a_layer_has_no_hook_or_child_of_its_own():
    model = torch.nn.ModuleDict({"linear1": Linear(4, 4)})
    layer = pickle.loads(pickle.dumps(model)).linear1
    assert not (layer._forward_pre_hooks or layer._forward_hooks) and list(layer.modules()) == [layer]
    assert list(model.state_dict()) == ["linear1.weight", "linear1.bias"]
    assert all(model.get_submodule(name) is module for name, module in model.named_modules())


def test_a_layer_that_attention_would_skip_is_reported(caplog):
    torch.nn.MultiheadAttention(4, 2).out_proj = Linear(4, 4)
    assert "never calls its out_proj" in caplog.text


def test_a_single_row_may_be_overwritten(where):
    x, w = leaves(where, torch.float32, (4,), (4, 4))
    found, expected = (torch.autograd.grad(f(x, w).relu_().sum(), (x, w)) for f in (linear, F.linear))
    assert_all_equal(found, expected)


def test_what_no_gradient_needs_is_not_kept():
    x, w = leaves("cpu", torch.float32, (2, 4), (4, 4))
    hidden = x + 1
    y, alive = linear(hidden, w.detach()), weakref.ref(hidden)
    del hidden
    assert y.requires_grad and alive() is None
