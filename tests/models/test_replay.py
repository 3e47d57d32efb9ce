"""`examples/replay.py`: a record passes with its own model, and fails on one changed weight or token."""

import json
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import tokenizers  # noqa: E402

from benchmarks.seeded_models import TINY, seeded_model  # noqa: E402
from examples import replay  # noqa: E402
from vyre_py.torch import make_invariant  # noqa: E402

ROOT = Path(__file__).parents[2]


@pytest.fixture
def model():
    return make_invariant(seeded_model(TINY))


@pytest.fixture
def record(model):
    return replay.generate(model, [[5, 6, 7, 8], [9, 10]], 6, seed=3, temperature=0.8, top_k=40, top_p=0.9)[1]


@pytest.mark.parametrize("path", sorted(ROOT.glob("tests/stored/*/replay.json")), ids=lambda p: p.parent.name)
def test_the_cpu_replays_what_a_gpu_generated(model, path):
    record = replay.read(path)
    replay.check(model, record)
    record["logits"][-1] = "0" * 16
    with pytest.raises(replay.ReplayError, match=f"token {len(record['tokens']) - 1} "):
        replay.check(model, record)


@pytest.mark.parametrize(("part", "index", "first"), [("tokens", 2, 2), ("tokens", 5, 5), ("prompt", 0, 0)])
def test_a_changed_token_is_named(model, record, part, index, first):
    record[part][index] ^= 1
    with pytest.raises(replay.ReplayError, match=f"token {first} of the generated ones differs"):
        replay.check(model, record)


def test_one_changed_bit_of_a_weight_fails(model, record):
    replay.check(model, record)
    model.model.layers[1].mlp.up_proj.weight.data.view(torch.int16)[3, 4] ^= 1
    with pytest.raises(replay.ReplayError, match="weights are not"):
        replay.check(model, record)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2"),
        ({"seed": "3"}, "`seed`"),
        ({"logits": []}, "a digest"),
        ({"format": 1}, "not a"),
    ],
)
def test_a_damaged_record_is_refused(record, tmp_path, change, message):
    (tmp_path / "record.json").write_text(json.dumps({**record, **change}))
    with pytest.raises(replay.ReplayError, match=message):
        replay.read(tmp_path / "record.json")


def test_the_two_commands(model, tmp_path, capsys):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    path = tmp_path / "record.json"
    command = ["generate", str(tmp_path), "w4 w9", str(path), "--tokens", "3"]
    replay.main(command)
    record = replay.read(path)
    assert record["prompt"] == [4, 9]
    assert capsys.readouterr().out.split() == [f"w{token}" for token in record["tokens"]]
    with pytest.raises(SystemExit, match="exists already"):
        replay.main(command)

    path.write_text(json.dumps(record, indent=2), encoding="utf-16")  # As PowerShell would save it.
    replay.main(["check", str(path)])
    printed = capsys.readouterr()
    assert "All 3 tokens" in printed.out and "replaying: 100%" in printed.err
