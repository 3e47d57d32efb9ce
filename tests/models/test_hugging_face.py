"""`make_invariant` on Hugging Face's models: the stock results, with the same bits in every mode."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import vyre_py as vy  # noqa: E402
from benchmarks.seeded_models import LLAMA_ROPE, TINY, seeded_model  # noqa: E402
from vyre_py.torch import make_invariant  # noqa: E402

SHAPES = {
    "llama": {**TINY, "max_position_embeddings": 16384, "rope_parameters": LLAMA_ROPE},
    "mistral": {**TINY, "sliding_window": 6},
    "qwen2": {**TINY, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": TINY,
    "gpt2": {"vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": 2048},
}
NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
BF16, F32 = torch.bfloat16, torch.float32
each_model = pytest.mark.parametrize(
    ("family", "dtype"), [*((family, BF16) for family in SHAPES), ("gpt2", F32), ("mistral", F32)], ids=str
)
each_device = pytest.mark.parametrize("home", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def converted(family="llama", dtype=BF16, home="cpu", **changes):
    return make_invariant(seeded_model({**SHAPES[family], **changes}, family, dtype, home))


def tokens(*shape):
    return torch.randint(96, shape, generator=torch.Generator().manual_seed(1))


def error(ours, exact):
    return ((ours.double() - exact).norm() / exact.norm()).item()


@each_model
def test_logits_and_gradients_are_the_stock_models(family, dtype):
    ids, model = tokens(1, 12), converted(family, dtype)
    exact = seeded_model(SHAPES[family], family, dtype).double()
    ours, theirs = model(ids, labels=ids), exact(ids, labels=ids)
    limit = 0.03 if dtype is BF16 else 1e-5
    assert error(ours.logits, theirs.logits) < limit
    assert ours.loss.item() == pytest.approx(theirs.loss.item(), rel=limit)
    ours.loss.backward()
    theirs.loss.backward()
    for (name, weight), other in zip(model.named_parameters(), exact.parameters(), strict=True):
        assert error(weight.grad, other.grad) < 4 * limit, name


@each_model
@each_device
@torch.no_grad()
def test_logits_depend_on_neither_batch_padding_nor_cache(family, dtype, home):
    model, ids = converted(family, dtype, home), tokens(3, 15).to(home)
    alone = model(ids[1:2, 3:]).logits[0]
    mask = torch.ones_like(ids)
    mask[1, :3] = mask[2, 9:] = 0
    assert torch.equal(model(ids, attention_mask=mask).logits[1, 3:], alone)

    mask[2] = 1
    for cache in transformers.DynamicCache(config=model.config), transformers.StaticCache(model.config, 16):
        steps = [
            model(ids[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits[1]
            for start, end in ((0, 5), (5, 13), (13, 14), (14, 15))
        ]
        assert torch.equal(torch.cat(steps)[3:], alone)


@each_device
@pytest.mark.parametrize(("family", "cache"), [("qwen2", None), ("qwen2", "static"), ("gpt2", "static")])
def test_generate_gives_the_logits_of_a_prefill(family, cache, home):
    model, ids = converted(family, home=home), tokens(2, 7).to(home)
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    options = {
        "output_logits": True,
        "return_dict_in_generate": True,
        "pad_token_id": 0,
        "disable_compile": True,
    }
    out = model.generate(ids, attention_mask=mask, max_new_tokens=4, cache_implementation=cache, **options)
    assert torch.equal(torch.stack(out.logits)[:, 0], model(out.sequences[:1, 2:-1]).logits[0, -4:].float())


@each_device
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_training_gives_the_logits_of_inference_and_repeats(family, home):
    ids, runs = tokens(2, 12).to(home), []
    for checkpointing in False, True:
        model = converted(family, home=home, **NO_DROPOUT)
        with torch.inference_mode():
            expected = model(ids).logits
        if checkpointing:
            model.gradient_checkpointing_enable()
        out = model.train()(ids, labels=ids)
        assert torch.equal(out.logits, expected)
        out.loss.backward()
        runs.append([weight.grad for weight in model.parameters()])
    assert all(map(torch.equal, *runs))


def test_dropout_in_attention_follows_the_seed():
    model, ids, losses = converted("gpt2", **{**NO_DROPOUT, "attn_pdrop": 0.5}).train(), tokens(1, 12), []
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        losses.append(model(ids, labels=ids).loss)
    assert losses[0] == losses[2] != losses[1]
    losses[0].backward()
    assert model.transformer.h[0].attn.c_attn.weight.grad.isfinite().all()


def test_autocast_decodes_as_it_prefills():
    model, ids = converted("qwen3", F32), tokens(1, 12)
    with torch.no_grad(), torch.autocast("cpu"):
        cache = model(ids[:, :-1]).past_key_values
        last = model(ids[:, -1:], past_key_values=cache).logits[0, 0]
        assert last.dtype is BF16 and torch.equal(last, model(ids).logits[0, -1])


@each_device
@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_autocast_to_the_weights_type_changes_no_logit(family, home):
    model, ids = converted(family, home=home), tokens(1, 12).to(home)
    expected = model(ids).logits
    with torch.autocast(home, BF16):
        assert torch.equal(model(ids).logits, expected)


def test_state_is_kept_and_saved_as_a_stock_model(tmp_path):
    model, ids = seeded_model(SHAPES["llama"]), tokens(1, 12)
    twin = type(model)(model.config)
    before = model.state_dict(keep_vars=True)
    assert make_invariant(make_invariant(model)) is model
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    assert twin.config._attn_implementation == "sdpa"

    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=F32)
    assert type(loaded) is transformers.LlamaForCausalLM and loaded.config._attn_implementation == "sdpa"
    # `to` rounds the stock model's table of frequencies too.
    for other in make_invariant(loaded.to(BF16)), copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(other(ids).logits, model(ids).logits)
    assert len(model(ids, output_hidden_states=True).hidden_states) == 3


@each_device
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
def test_a_hook_that_only_looks_at_the_activation_changes_no_logit(kind, home):
    model, ids, seen = converted(home=home), tokens(1, 12).to(home), []
    expected = model(ids).logits
    register = getattr(model.model.layers[0].mlp.act_fn, f"register_{kind}")
    register(lambda module, inputs, *outputs: seen.append(inputs[0].shape))
    out = model(ids, labels=ids)
    out.loss.backward()
    assert torch.equal(out.logits, expected) and seen == [(1, 12, 96)]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_hook_that_changes_the_activation_acts_as_in_the_stock_model(backend):
    ours, exact = (m.model.layers[0].mlp for m in (converted(), seeded_model(SHAPES["llama"]).double()))
    x = torch.randn(12, 64, generator=torch.Generator().manual_seed(1)).to(BF16)
    for mlp in ours, exact:
        mlp.act_fn.register_forward_hook(lambda module, inputs, y: y * (torch.arange(96) % 3))
    run = torch.compile(ours, backend=backend, fullgraph=True) if backend else ours
    y, expected = run(x), exact(x.double())
    y.sum().backward()
    expected.sum().backward()
    assert error(y, expected) < 0.01
    for weight, other in zip(ours.parameters(), exact.parameters(), strict=True):
        assert error(weight.grad, other.grad) < 0.01


class Silenced(torch.nn.SiLU):
    def forward(self, x):
        return x * 0


@pytest.mark.parametrize("how", ["subclass", "attribute", "global hook"])
def test_the_fused_gate_skips_no_code_of_the_users(how, request):
    mlp, x = converted().model.layers[0].mlp, torch.ones(12, 64, dtype=BF16)
    assert mlp(x).any()
    if how == "subclass":
        mlp.act_fn = Silenced()
    elif how == "attribute":
        mlp.act_fn.forward = Silenced().forward
    else:
        register = torch.nn.modules.module.register_module_forward_hook
        request.addfinalizer(register(lambda module, _, y: y * 0 if module is mlp.act_fn else y).remove)
    assert not mlp(x).any()


def test_a_parametrized_norm_is_checked():
    model = converted()
    torch.nn.utils.parametrize.register_parametrization(model.model.norm, "weight", torch.nn.Mish())
    with pytest.raises(vy.LaunchError, match="mish is not known to be exact"):
        model(tokens(1, 12))


def test_a_module_added_later_is_checked():
    model = converted()
    attention = model.model.layers[1].self_attn
    attention.q_proj = torch.nn.Sequential(attention.q_proj, torch.nn.Mish())
    with pytest.raises(vy.LaunchError, match=r"`model.layers.1.self_attn.q_proj.1` \(Mish\): mish is"):
        model(tokens(1, 12))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "padding between"),
        ({"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.bool)}, "four axes"),
        ({"position_ids": torch.tensor([[0, 1, 0, 1]]), "use_cache": False}, "packed sequences"),
        ({"is_causal": False}, "not causal"),
    ],
)
def test_other_masks_are_refused(arguments, message):
    with pytest.raises(vy.LaunchError, match=message):
        converted()(tokens(1, 4), **arguments)


@pytest.mark.parametrize("positions", [None, torch.tensor([[4]])])
@pytest.mark.parametrize("is_static", [False, True])
def test_a_mask_without_the_cached_tokens_is_refused(positions, is_static):
    model, ids = converted(), tokens(1, 5)
    cache = transformers.StaticCache(model.config, 8) if is_static else None
    cache = model(ids[:, :4], past_key_values=cache).past_key_values
    with pytest.raises(vy.LaunchError, match="shorter than the cached tokens"):
        model(ids[:, 4:], torch.ones_like(ids[:, 4:]), positions, cache)


def test_a_layer_with_an_argument_that_is_not_known_is_refused(monkeypatch):
    layer = transformers.models.qwen3.modeling_qwen3.Qwen3MLP

    def forward(self, x, scale=1): ...

    forward.__module__, forward.__qualname__ = layer.__module__, "Qwen3MLP.forward"
    monkeypatch.setattr(layer, "forward", forward)
    with pytest.raises(vy.LaunchError, match=r"layers.0.mlp` \(Qwen3MLP\) takes other arguments"):
        converted("qwen3")


def test_a_stock_layer_added_later_is_converted_by_another_call():
    model, ids = converted(), tokens(1, 12)
    expected = model(ids).logits
    model.model.layers[1] = seeded_model(SHAPES["llama"]).model.layers[1]
    assert torch.equal(make_invariant(model)(ids).logits, expected)


def test_changing_the_attention_afterwards_is_refused():
    model = converted()
    model.set_attn_implementation("sdpa")
    with pytest.raises(vy.LaunchError, match="changed to 'sdpa'"):
        model(tokens(1, 12))
    assert torch.equal(make_invariant(model)(tokens(1, 12)).logits, converted()(tokens(1, 12)).logits)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma", {}, "of the type gemma"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rotary_emb.*type dynamic"),
    ],
)
def test_a_refused_model_is_left_as_it_was(family, changes, message):
    model = seeded_model({**TINY, **changes}, family)
    classes = [type(module) for module in model.modules()]
    with pytest.raises(vy.LaunchError, match=message):
        make_invariant(model)
    assert [type(module) for module in model.modules()] == classes
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("home", "backend"), [("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_compiled_as_one_graph_with_the_same_bits(home, backend):
    model, ids = converted(home=home, num_hidden_layers=1 + (home == "cuda")), tokens(2, 12).to(home)
    mask = torch.ones_like(ids)
    mask[0, :2] = 0
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with torch.no_grad():
        assert torch.equal(compiled(ids, attention_mask=mask).logits, model(ids, attention_mask=mask).logits)


@pytest.mark.gpu
@each_model
@torch.no_grad()
def test_the_cpu_gives_the_gpus_logits(family, dtype):
    ids = tokens(2, 1100)
    ours, theirs = converted(family, dtype)(ids, labels=ids), converted(family, dtype, "cuda")
    theirs = theirs(ids.cuda(), labels=ids.cuda())
    assert torch.equal(ours.logits, theirs.logits.cpu()) and ours.loss.item() == theirs.loss.item()


@pytest.mark.gpu
@torch.no_grad()
def test_decoding_as_a_cuda_graph():
    model, ids = converted(home="cuda"), tokens(2, 12).cuda()
    cache, token = transformers.StaticCache(model.config, 16), ids[:, 6:7].clone()
    model(ids[:, :6], past_key_values=cache)
    model(token, past_key_values=cache)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(token, past_key_values=cache).logits
    for position in range(7, 12):
        token.copy_(ids[:, position, None])
        graph.replay()
        assert torch.equal(logits[:, 0], model(ids).logits[:, position])
