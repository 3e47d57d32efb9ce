import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vyre_py as vy
from benchmarks.air_expressions import (
    INPUTS,
    Code,
    P,
    challenge,
    evaluate_row,
    generate,
    number,
    random_inputs,
)
from vyre_py.kernels import air
from vyre_py.kernels.air import source
from vyre_py.kernels.air.expression import read_expression
from vyre_py.tune import build

REAL = Path(__file__).parents[3] / "shared" / "airs"
needs_real = pytest.mark.skipif(not REAL.is_dir(), reason="needs ZisK's expressions beside the checkout")


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    def write(content, name="air.json"):
        path = tmp_path_factory.mktemp("air") / name
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return write


def expected_q(code, inputs, blowup_bits):
    rows = [evaluate_row(code, inputs, row, blowup_bits) for row in range(len(inputs["zi"]))]
    return np.array(rows, np.uint64).T


def small():
    c = Code([1, 3, 1], consts=2)
    product = c.op("mul", c.op("add", c.cm(0, -1), {"type": "const", "id": 1}), challenge(1))
    return c.finish(c.op("sub", product, c.cm(1, 1)))


def integers(texts):
    return np.array([int(text) for text in texts], np.uint64)


def real_runs():
    """Compiling for "cpu" is slow, so it gets each case once: both AIRs, whole and in chunks."""
    once = [(0, None), (1, 64), (2, 100), (3, None)]
    for run in [*once, (0, 30), (1, None), (2, None), (3, 48)]:
        yield from ((device, *run) for device in ["reference", "sim"] + ["cpu"] * (run in once))
        yield pytest.param("cuda", *run, marks=pytest.mark.gpu)


@needs_real
@pytest.mark.parametrize(("device", "case_number", "chunk"), list(real_runs()))
def test_real_expressions_give_the_provers_values(case_number, chunk, device):
    case = json.loads((REAL / "cexp_eval.json").read_text())["cases"][case_number]
    arrays = {"zi": integers(case["zi"])}
    for kind in "cm", "const":
        arrays[kind] = [None] * (1 + max(column["id"] for column in case[kind]))
        for column in case[kind]:
            arrays[kind][column["id"]] = integers(column["values"]).reshape(-1, column["dim"]).T.copy()
    for name in INPUTS.values():
        if case.get(name):
            arrays[name] = np.array([integers(entry["value"]) for entry in case[name]])
    path = (
        REAL / {"Binary": "binary_cexp.json", "MemAlignReadByte": "memalign_readbyte_cexp.json"}[case["air"]]
    )
    evaluator = air.load(path).compile(case["n_bits"], case["blowup_bits"], device, chunk=chunk)
    assert (len(evaluator.plan.chunks) > 1, evaluator.plan.stack_bytes) == (chunk is not None, 0)
    np.testing.assert_array_equal(evaluator(**arrays), integers(case["q"]).reshape(-1, 3).T)


@needs_real
def test_the_provers_own_pair_of_files(device):
    path, starkinfo = (REAL / f"SpecifiedRanges.{part}.json" for part in ("expressionsinfo", "starkinfo"))
    maps = json.loads(starkinfo.read_text())
    (entry,) = [e for e in json.loads(path.read_text())["expressionsCode"] if e["expId"] == maps["cExpId"]]
    inputs = random_inputs(maps, 512)
    q = air.load(path, starkinfo).compile(device=device)(**inputs)
    np.testing.assert_array_equal(q, expected_q(entry["code"], inputs, 1))


@pytest.mark.parametrize(("algebra", "chunk"), [(True, 40), (False, None)])
def test_a_generated_expression(write, device, algebra, chunk):
    content = generate(70, columns=20, seed=3)
    inputs = random_inputs(content, 256)
    evaluator = air.load(write(content)).compile(6, 2, device, algebra=algebra, chunk=chunk)
    np.testing.assert_array_equal(evaluator(**inputs), expected_q(content["code"], inputs, 2))


@settings(max_examples=20, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32), algebra=st.sampled_from([True, True, True, False]))
def test_the_algebra_holds_for_any_shape_of_expression(write, seed, algebra):
    rng, c = random.Random(seed), Code([1, 1, 3])
    values = [c.cm(0), c.cm(1, 2), c.cm(2, -3), {"type": "const", "id": 0}, *map(challenge, range(3))]
    values += [{"type": "public", "id": 1}, {"type": "airvalue", "id": 2, "dim": 3}]
    values += map(number, [0, 1, -1, -2, 2**40])
    for _ in range(rng.randint(1, 25)):
        operands = rng.sample([rng.choice(values[-2:]), rng.choice(values)], 2)
        op = rng.choice(["add", "sub", "mul", "mul"] * 3 + ["copy"])
        values.append(c.op(op, *operands[: 1 if op == "copy" else 2]))
    content = c.finish(values[-1])
    if rng.random() < 0.5:
        content["code"][-1] |= {"op": "copy", "src": [values[-1]]}
    inputs = random_inputs(content, 4, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "build_chunk", lambda *_: build.Built(""))  # The reference needs no code.
        patch.setenv("VYRE_CACHE", "off")
        evaluator = air.load(write(content)).compile(1, 1, "reference", algebra=algebra)
    np.testing.assert_array_equal(evaluator(**inputs), expected_q(content["code"], inputs, 1))


def test_a_horner_chain_is_reduced_once_and_its_powers_take_few_levels(write):
    c = Code([1] * 3000)
    total = c.cm(0)
    for id in range(1, 3000):
        total = c.op("add", c.op("mul", total, challenge(0)), c.op("add", c.cm(id), challenge(1)))
    kernel = source.row_kernel(read_expression(write(c.finish(total)), None).nodes, 3, 1, algebra=True)
    assert str(kernel.program.items[0]).count("reduce") == 2, "for the chain, and for its product with Zi"
    assert len(kernel.table.recipes()[1]) < 30


def test_the_kernel_is_what_its_text_says(write):
    program = source.row_kernel(read_expression(write(generate(99)), None).nodes, 3, 1, algebra=True).program
    assert program == vy.parse(program.span.source.text, program.span.source.name)


def test_sections_and_device_arrays_are_used_in_place(write, device):
    content = small()
    inputs, loaded = random_inputs(content, 8), air.load(write(content))
    cm = inputs["cm"]
    sections = {1: vy.DeviceArray(np.concatenate([cm[0], cm[2]]), device), 2: vy.DeviceArray(cm[1], device)}
    arrays = {
        "cm": loaded.columns(sections),
        "const": vy.DeviceArray(np.concatenate(inputs["const"]), device),
    }
    arrays |= {name: vy.DeviceArray(inputs[name], device) for name in ("zi", "challenges")}
    evaluator = loaded.compile(2, 1, device)
    np.testing.assert_array_equal(evaluator(**arrays).numpy(), expected_q(content["code"], inputs, 1))
    out = vy.DeviceArray.zeros((3, 8), "u64", device)
    again = evaluator.bind(**arrays, out=out)
    inputs = random_inputs(content, 8, seed=1) | {"const": inputs["const"], "zi": inputs["zi"]}
    sections[1].copy_from(np.concatenate([inputs["cm"][0], inputs["cm"][2]]))
    sections[2].copy_from(inputs["cm"][1])
    arrays["challenges"].copy_from(inputs["challenges"])
    assert again() is out
    np.testing.assert_array_equal(out.numpy(), expected_q(content["code"], inputs, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_librarys_arrays_give_one_of_its_own(write, library):
    module, content = pytest.importorskip(library), generate(70, columns=20, seed=3)
    inputs = random_inputs(content, 256)
    move = (lambda array: module.from_numpy(array).cuda()) if library == "torch" else module.asarray
    arrays = {
        name: [*map(move, given)] if type(given) is list else move(given) for name, given in inputs.items()
    }
    evaluator, stream = air.load(write(content)).compile(6, 2, "cuda", chunk=40), module.cuda.Stream()
    with module.cuda.stream(stream) if library == "torch" else stream:
        q = evaluator(**arrays)
        found = q.cpu().numpy() if library == "torch" else q.get()
    np.testing.assert_array_equal(found, expected_q(content["code"], inputs, 2))


def test_a_pair_of_files(write):
    content = small()
    code = content.pop("code")
    path = write(
        {"expressionsCode": [{"expId": 3, "code": []}, {"expId": 7, "code": code}]}, "a.expressionsinfo.json"
    )
    with pytest.raises(vy.ParseError, match="starkinfo="):
        air.load(path)
    with pytest.raises(vy.ParseError, match="`cExpId` 8"):
        air.load(path, write(content | {"cExpId": 8}))
    starkinfo = content | {"cExpId": 7, "starkStruct": {"nBits": 2, "nBitsExt": 3}}
    path.with_name("a.starkinfo.json").write_text(json.dumps(starkinfo))
    inputs = random_inputs(content, 8)
    np.testing.assert_array_equal(air.load(path).compile(device="sim")(**inputs), expected_q(code, inputs, 1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-40], "air.json is cut short"),
        (lambda text: "[]", "does not hold a JSON object"),
        (lambda text: text.replace('"challenge"', '"xDivXSubXi"'), "operation 1: .*'xDivXSubXi' is unknown"),
        (lambda text: text.replace('"sub"', '"div"'), "operation 2: .*'div' is unknown"),
        (lambda text: text.replace('"q"', '"tmp"'), "does not write `q`"),
        (lambda text: text.replace('"const", "id": 1', '"const", "id": 2'), "`const` 2 is not among"),
        (lambda text: text.replace('"const", "id": 1', '"tmp", "id": 9'), "`tmp` 9 is read before"),
        (lambda text: text.replace('"const", "id": 1', '"number", "value": "1e3"'), "'1e3' is not a decimal"),
        (lambda text: text.replace('"prime": -1, "dim": 1', '"prime": -1, "dim": 3'), "`cm` 0 has `dim` 3"),
        (lambda text: text.replace('"prime": -1', '"prime": "a"'), "`prime` cannot be 'a'"),
        (lambda text: text.replace('"boundaryId": 0', '"boundaryId": 1'), "`boundaryId` 1"),
        (lambda text: text.replace('"code"', '"kode"'), "`code` is missing"),
    ],
)
def test_a_bad_file_gets_an_error_that_names_the_fault(write, change, message):
    with pytest.raises(vy.ParseError, match=message):
        air.load(write(change(json.dumps(small()))))


def test_a_bad_call_gets_an_error_that_names_the_argument(write):
    loaded, inputs = air.load(write(small())), random_inputs(small(), 8)
    for n_bits, blowup_bits, name in (None, 1, "n_bits"), (-1, 1, "n_bits"), (30, 3, "blowup_bits"):
        with pytest.raises(vy.ValidationError, match=name):
            loaded.compile(n_bits, blowup_bits, "sim")
    evaluator, cm = loaded.compile(2, 1, "sim"), inputs["cm"]
    for change, message in [
        ({"cm": [cm[0], cm[1].T.copy()]}, r"cm\[1\] has the shape \(8, 3\), not \(3, 8\)"),
        ({"cm": cm[:1]}, r"uses cm\[1\], which was not given"),
        ({"cm": [cm[0].view(np.int64), cm[1]]}, r"cm\[0\] holds int64"),
        ({"cm": [cm[0], np.asfortranarray(cm[1])]}, "cm_1.* strided"),
        ({"cm": np.concatenate(cm)}, "air.columns"),
        ({"zi": inputs["zi"][:4]}, "zi has the shape"),
        ({"zi": [P] * 8}, "zi is a list"),
        ({"challenges": inputs["challenges"][:1]}, r"challenges has the shape \(1, 3\), not \(2, 3\)"),
        ({"challenges": None}, "uses challenges"),
        ({"challenge": None}, "takes no `challenge`"),
        ({"out": cm[0]}, "out has the shape"),
        ({"out": cm[1]}, "overlap"),
    ]:
        with pytest.raises(vy.LaunchError, match=message):
            evaluator(**inputs | change)
