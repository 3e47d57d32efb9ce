"""`make_invariant` on models of `torch.nn` and on any `forward`: what it replaces, and what it refuses."""

import copy
import math

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.nn.utils import parametrize  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import vyre_py as vy  # noqa: E402
import vyre_py.torch as vt  # noqa: E402
from vyre_py.torch import make_invariant  # noqa: E402

each_device = pytest.mark.parametrize("home", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def updated(x):
    y = x.clone()
    y += 0.1
    y *= x
    y /= 3
    return y.sub_(x, alpha=0.3)


def pairs(x):
    return torch.view_as_complex(x.unflatten(-1, (-1, 2)))


def routed(x):
    top = x.topk(3)
    chosen = torch.zeros_like(x).scatter_(-1, top.indices, top.values)
    return chosen.index_add_(0, torch.tensor([2, 0], device=x.device), x[:2].sort(descending=True).values)


FORMULAS = {
    "scalars": lambda x: (1 - x) / 3 + 0.1 * x - 2 / (x.abs() + 1),
    "integers": lambda x: x * (torch.arange(64, device=x.device) / 7).to(x.dtype) + (x > 0).long().cumsum(-1),
    "in place": updated,
    "powers": lambda x: x**2 + x.pow(3) + (x.square() + 1) ** -0.5 + (x.abs() + 1).reciprocal(),
    "frequencies": lambda x: x * 100 ** (-torch.arange(0.0, 64, dtype=x.dtype, device=x.device) / 64),
    "functions": lambda x: (
        x.tanh() + torch.sigmoid(x) + x.erf() + (x.exp() + 1).log().sqrt() + x.sin() * x.cos()
    ),
    "activations": lambda x: (
        functional.gelu(x) + functional.silu(x * 1, True) + functional.leaky_relu(x, 0.3)
    ),
    "gate": lambda x: functional.glu(functional.gelu(x, approximate="tanh")),
    "norm": lambda x: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6),
    "moments": lambda x: x.sum((1, 2))[:, None] + x.var(1, unbiased=False) + x.std(dim=1) + x.mean(),
    "normalize": lambda x: functional.normalize(x, dim=-1) + functional.rms_norm(x, (64,)),
    "softmax": lambda x: x.softmax(-1) + functional.log_softmax(x, dim=-1),
    "products": lambda x: (x @ x[0].T) @ x[None] + (x @ x[0, 0])[..., None] + (x[0, :, 0] @ x)[:, None],
    "einsum": lambda x: torch.einsum("...qd,kd->k...q", x, x[0]) + torch.einsum("bqd, bkd -> kbq", [x, x]),
    "complex": lambda x: torch.view_as_real(pairs(x) * torch.polar(x[..., :32].abs(), x[..., 32:])),
    "experts": routed,
    "smooth": lambda x: functional.softplus(x, 2) + functional.logsigmoid(x) + x.logsumexp(-1, True),
    "lengths": lambda x: x.norm(dim=-1) + torch.linalg.norm(x, dim=2) + x.sum(axis=2, keepdims=False),
    "losses": lambda x: nn.MSELoss()(x, x.flip(0)) + nn.BCEWithLogitsLoss(reduction="none")(x, x.sigmoid()),
    "attention": lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_replacement_computes_what_pytorch_does(name):
    x = randn(3, 5, 64).requires_grad_()
    exact = x.detach().double().requires_grad_()
    ours, theirs = make_invariant(Apply(FORMULAS[name]))(x), FORMULAS[name](exact)
    assert ours.dtype is torch.float32
    torch.testing.assert_close(ours.double(), theirs, rtol=2e-5, atol=2e-4)
    weights = randn(*ours.shape)
    ours.backward(weights)
    theirs.backward(weights.double())
    torch.testing.assert_close(x.grad.double(), exact.grad, rtol=1e-4, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FORMULAS)
def test_a_replacement_has_the_same_bits_on_the_cpu_and_a_gpu(name, dtype):
    dtype = torch.float32 if name == "complex" else dtype
    model, x = make_invariant(Apply(FORMULAS[name])), randn(3, 50, 64, dtype=dtype)
    assert torch.equal(model(x.cuda()).cpu(), model(x))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_inductor_skips_no_rounding(dtype):
    def formula(x):
        narrow, stored = x.bfloat16().clone(), torch.empty_like(x, dtype=torch.bfloat16)
        narrow += x.float()
        stored[:] = x.float() * 3
        x = (narrow.float() + stored.float() + x.bfloat16().clamp(max=0.1).float()).to(x.dtype)
        return FORMULAS["scalars"](updated(x)).half().float() * x + FORMULAS["norm"](x + x * x)

    model, x = make_invariant(Apply(formula)), randn(3, 50, 64, dtype=dtype).cuda()
    assert torch.equal(torch.compile(model, fullgraph=True)(x), model(x))
    outer = make_invariant(nn.Sequential(Apply(formula)))
    outer[0].compile()
    assert all(torch.equal(outer(x), model(x)) for _ in range(3))


def test_a_scalar_is_not_rounded_to_16_bits_and_divides_exactly():
    x = randn(1000, dtype=torch.bfloat16)
    wide = x.float().numpy()
    for formula in lambda x: x + 0.1, lambda x: x / 0.7, lambda x: 0.7 / x:
        assert torch.equal(make_invariant(Apply(formula))(x), torch.from_numpy(formula(wide)).bfloat16())


@each_device
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_and_pooling_that_are_written_out_ignore_padding(home, dtype):
    def pooled(x, is_token):
        scores = (x @ x.transpose(1, 2) / math.sqrt(64)).masked_fill(~is_token[:, None], -math.inf)
        return (scores.softmax(-1) @ x * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True)

    model, x = make_invariant(Apply(pooled)), randn(2, 45, 64, dtype=dtype).to(home)
    is_token = torch.ones(2, 45, dtype=torch.bool, device=home)
    is_token[1, :3] = is_token[1, 40:] = False
    assert torch.equal(model(x, is_token)[1], model(x[1:, 3:40], is_token[1:, 3:40])[0])


@each_device
def test_transformer_encoder(home):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 2, 96, 0.0, "gelu", batch_first=True)
    stock = nn.TransformerEncoder(layer, 2).to(home)
    model, x = make_invariant(copy.deepcopy(stock)), randn(3, 9, 64).to(home)
    padding = torch.zeros(3, 9, dtype=torch.bool, device=home)
    padding[1, 6:] = True
    trained = model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(trained, stock(x, src_key_padding_mask=padding), rtol=1e-4, atol=1e-4)
    with torch.no_grad():  # Here the stock model takes a fused kernel and nested tensors.
        assert torch.equal(model.eval()(x, src_key_padding_mask=padding), trained)
        assert torch.equal(model(x[1, :6]), trained[1, :6])
        future = nn.Transformer.generate_square_subsequent_mask(9, device=home)
        assert torch.equal(model(x, future)[:, :4], model(x[:, :4], future[:4, :4]))


def test_multihead_attention_with_its_weights():
    torch.manual_seed(0)
    stock = nn.MultiheadAttention(64, 2, kdim=32, vdim=32)
    query, memory, mask = randn(5, 3, 64), randn(7, 3, 32), randn(6, 5, 7)
    for average in True, False:
        options = {"attn_mask": mask, "average_attn_weights": average}
        ours = make_invariant(copy.deepcopy(stock))(query, memory, memory, **options)
        torch.testing.assert_close(ours, stock(query, memory, memory, **options))


@pytest.mark.parametrize("layer", [nn.Linear, vt.Linear])
def test_products_do_not_depend_on_the_width(layer):
    narrow, x = layer(1100, 16, bias=False), randn(1, 1100)
    fused = vt.linear(x, narrow.weight.repeat(20, 1))[:, :16]
    assert not torch.equal(vt.linear(x, narrow.weight), fused)
    assert torch.equal(make_invariant(narrow)(x), fused)


def test_vyres_operators_may_be_called_directly():
    def formula(x):
        return vt.softmax(vt.rms_norm(vt.linear(x, x[0]), (5,)), -1)

    assert torch.equal(make_invariant(Apply(formula))(randn(3, 5, 64)), formula(randn(3, 5, 64)))


def test_layers_that_are_not_exact_are_all_named_and_nothing_is_converted():
    model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Conv1d(1, 1, 1), nn.BatchNorm1d(1)))
    with pytest.raises(vy.LaunchError, match=r"`1.0` \(Conv1d\) runs conv1d.*\n.*`1.1` \(BatchNorm1d\)"):
        make_invariant(model)
    assert type(model[0]) is nn.Linear and type(model) is nn.Sequential
    x = randn(2, 1, 4)
    expected = model[1](vt.linear(x, model[0].weight, model[0].bias))
    assert torch.equal(make_invariant(model, trusted=[nn.Conv1d, nn.BatchNorm1d])(x), expected)


@pytest.mark.parametrize(
    ("formula", "named"),
    [
        (lambda x: x.cumsum(0), "cumsum"),
        (lambda x: torch.einsum("ij,kj", x, x), "einsum"),
        (lambda x: pairs(x).exp(), "exp of complex"),
        (lambda x: x.round(decimals=2), "this form of round"),
        (lambda x: torch.ops.aten.softmax(x, 0), "softmax"),
        (lambda x: x + torch.randn(4), "randn"),
        (lambda x: x[torch.randperm(2)], "randperm"),
        (lambda x: x * torch.linspace(0, 1, 4), "linspace"),
        (lambda x: x**1.7, "pow with an exponent"),
        (lambda x: torch.add(x, x, out=x), "this form of add"),
        (lambda x: torch.from_numpy(x.numpy().cumsum()), "numpy"),
        (lambda x: torch.ops.aten.mm.default(x, x.T), "mm"),
    ],
)
def test_an_operator_that_is_not_exact_is_named_with_its_module(formula, named):
    model = make_invariant(nn.Sequential(nn.ReLU(), nn.Sequential(Apply(formula))))
    with pytest.raises(vy.LaunchError, match=rf"in `1.0` \(Apply\): {named}.* not known to be exact"):
        model(randn(2, 4))
    assert randn(2, 4).cumsum(0).shape == (2, 4)  # The guard has ended.


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused_unless_it_is_trusted():
    model = nn.Sequential(Apply(torch.jit.CompilationUnit("def f(x):\n return x.tanh()\n").f))
    for _ in range(2):
        with pytest.raises(vy.LaunchError, match=r"in `0` \(Apply\): aten.tanh.*TorchScript"):
            make_invariant(model)(randn(4))
    assert torch.equal(make_invariant(model, trusted=[Apply])(randn(4)), randn(4).tanh())


def test_a_submodule_may_be_compiled_and_a_graph_may_break():
    graphs = []

    def backend(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return graph

    def broken(x):
        torch._dynamo.graph_break()
        return x.tanh() / 3

    model = make_invariant(nn.Sequential(Apply(lambda x: x / 3), Apply(broken)))
    x, expected = randn(64), copy.deepcopy(model)(randn(64))
    assert torch.equal(torch.compile(copy.deepcopy(model), backend="aot_eager")(x), expected)
    torch.compiler.reset()
    model[0].compile(backend=backend, fullgraph=True)
    assert torch.equal(model(x), expected) and torch.equal(model(x), expected)
    assert len(graphs) == 1 and any("vyre.arithmetic" in target for target in graphs[0])


def test_an_operator_is_refused_whenever_it_first_runs():
    model = make_invariant(Apply(lambda x: x.cumsum(0) if len(x) > 1 else x))
    model(randn(1))
    with pytest.raises(vy.LaunchError, match="cumsum"):
        model(randn(2))


def test_the_hooks_of_the_model_itself_are_checked():
    model = make_invariant(nn.ReLU())
    model.register_forward_hook(lambda module, arguments, y: y.cumsum(0))
    with pytest.raises(vy.LaunchError, match="cumsum"):
        model(randn(2))


def test_a_checkpointed_function_has_the_same_gradients():
    def formula(x):
        return x.tanh().exp()

    x = randn(64).requires_grad_()
    models = Apply(formula), Apply(lambda x: checkpoint(formula, x, use_reentrant=False))
    plain, recomputed = (torch.autograd.grad(make_invariant(model)(x).sum(), x)[0] for model in models)
    assert torch.equal(plain, recomputed)


def test_equal_elements_are_sorted_in_order():
    keys = torch.arange(200) % 2
    assert make_invariant(Apply(torch.argsort))(keys).tolist() == [*range(0, 200, 2), *range(1, 200, 2)]
    assert make_invariant(Apply(lambda x: x.topk(3).indices))(keys.float()).tolist() == [1, 3, 5]


def test_a_deviation_does_not_overflow_on_the_way():
    assert make_invariant(Apply(torch.std))(torch.tensor([-300.0, 0, 300]).half()) == 300


def test_parametrizations_come_and_go():
    layer, x = nn.Linear(64, 64), randn(3, 64)
    for _ in range(2):
        parametrize.register_parametrization(layer, "weight", nn.Tanh())
        expected = make_invariant(layer)(x)
        assert torch.equal(parametrize.remove_parametrizations(layer, "weight")(x), expected)
    assert type(type(layer)(2, 2)) is nn.Linear


def test_a_bias_in_16_bit_attention_is_refused():
    model = make_invariant(Apply(lambda x: functional.scaled_dot_product_attention(x, x, x, x[0, :, :5])))
    with pytest.raises(vy.LaunchError, match="adds a bias"):
        model(randn(1, 5, 32, dtype=torch.bfloat16))


def test_what_cannot_be_converted():
    patched = nn.Linear(2, 2)
    patched.forward = lambda x: x
    for model, message in (patched, "of its own"), (nn.LazyLinear(2), "lazy"), (len, "given a builtin"):
        with pytest.raises(vy.LaunchError, match=message):
            make_invariant(model)
    with pytest.raises(vy.LaunchError, match="whole model is trusted"):
        make_invariant(nn.ReLU(), trusted=[nn.ReLU])
