"""A converted model under PyTorch's data parallelism. One process stands for the group."""

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import distributed, nn  # noqa: E402
from torch.distributed import fsdp  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402

import vyre_py as vy  # noqa: E402
from vyre_py.torch import make_invariant  # noqa: E402


@pytest.fixture(autouse=True)
def group():
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def stock():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64))


def sharded(model):
    mesh = init_device_mesh("cpu", (1,))
    fsdp.fully_shard(model[0], mesh=mesh)
    fsdp.fully_shard(model, mesh=mesh)
    return model


@pytest.mark.parametrize("steps", [(make_invariant, sharded), (sharded, make_invariant)])
def test_fully_shard_changes_no_output_or_gradient(steps):
    whole, model, x = make_invariant(stock()), steps[1](steps[0](stock())), torch.randn(5, 64)
    expected, found = whole(x), model(x)
    assert torch.equal(found, expected)
    expected.sum().backward()
    found.sum().backward()
    for weight, other in zip(model.parameters(), whole.parameters(), strict=True):
        assert torch.equal(weight.grad.to_local(), other.grad)


@pytest.mark.filterwarnings("ignore:FSDP is switching to use `NO_SHARD`")
def test_what_an_fsdp_wrapper_calls_is_still_checked():
    model, x = make_invariant(stock()), torch.randn(5, 64)
    expected, wrapped = model(x), copy.deepcopy(model[0])
    model[0] = fsdp.FullyShardedDataParallel(wrapped, device_id=torch.device("cpu"))
    assert torch.equal(model(x), expected)
    model[1] = fsdp.FullyShardedDataParallel(nn.Mish(), device_id=torch.device("cpu"))
    with pytest.raises(vy.LaunchError, match="mish is not known to be exact"):
        model(x)


def test_mixed_precision_gives_the_logits_of_the_rounded_weights():
    pytest.importorskip("transformers")
    from benchmarks.seeded_models import TINY, seeded_model

    sampler, ids = make_invariant(seeded_model(TINY)), torch.arange(12)[None]
    trainer, policy = copy.deepcopy(sampler).float(), fsdp.MixedPrecisionPolicy(torch.bfloat16)
    for module in *trainer.model.layers, trainer:
        fsdp.fully_shard(module, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
    assert torch.equal(trainer(ids).logits, sampler(ids).logits)
