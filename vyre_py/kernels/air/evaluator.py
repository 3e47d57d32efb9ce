"""An AIR's expression, compiled for one trace size and one device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

import vyre_py as vy
from vyre_py.ir.config import whole_number
from vyre_py.kernels.air import source
from vyre_py.kernels.air.expression import INPUTS, Expression, FilePath, read_expression
from vyre_py.kernels.air.table import ENTRY_WORDS, Table
from vyre_py.runtime import empty_like, find_device, stream_of, untraced
from vyre_py.stages import without_collection
from vyre_py.tune.tuner import SIZES, NoAssembler, tune

_MOST_BITS = 32
"""Goldilocks has no larger domain of a power of two."""
_CONFIG = vy.DispatchConfig(bounds="unchecked")


def load(path: FilePath, starkinfo: FilePath | None = None) -> Air:
    """Reads a file that holds the maps and `code`, or pil2-proofman's expressionsinfo and starkinfo files."""
    with without_collection():
        return Air(read_expression(path, starkinfo))


class Air:
    """A constraint expression. `n_bits` and `blowup_bits` are those of its starkinfo file, or None."""

    def __init__(self, expression: Expression) -> None:
        self._expression = expression
        self.operations = expression.operations
        self.n_bits = expression.n_bits
        self.blowup_bits = expression.blowup_bits

    def columns(self, sections: Mapping[int, Any]) -> list[Any]:
        """The list for `cm`, as views of the sections, each of shape (columns, rows), by their stage."""
        if not isinstance(sections, Mapping):
            raise vy.LaunchError("sections must map each stage to its array", "write {1: first, 2: second}")
        views: list[Any] = []
        for id, (dim, stage, position) in enumerate(self._expression.columns["cm"]):
            if stage is None or position is None or stage not in sections:
                views.append(None)
                continue
            shape = _shape(sections[stage], f"the section of stage {stage}")
            if len(shape) != 2 or shape[0] < position + dim:
                message = f"the section of stage {stage} has the shape {shape}, which does not hold cm[{id}]"
                raise vy.LaunchError(
                    message, f"give it the shape (columns, rows), from {position + dim} columns up"
                )
            views.append(sections[stage][position : position + dim])
        return views

    def compile(
        self,
        n_bits: int | None = None,
        blowup_bits: int | None = None,
        device: str = "auto",
        *,
        chunk: int | None = None,
        algebra: bool = True,
        executor: Executor | None = None,
    ) -> Evaluator:
        """An evaluator for 2^(n_bits + blowup_bits) rows. The sizes default to those of the starkinfo file.

        `chunk` and `executor` are those of `tune_chunks`. Without `algebra` the code runs as it is written.
        """
        n_bits = whole_number("n_bits", self.n_bits if n_bits is None else n_bits, 0, _MOST_BITS)
        blowup_bits = self.blowup_bits if blowup_bits is None else blowup_bits
        blowup_bits = whole_number("blowup_bits", blowup_bits, 0, _MOST_BITS - n_bits)
        return Evaluator(self._expression, n_bits, blowup_bits, device, chunk, algebra, executor)

    def __repr__(self) -> str:
        return f"<Air of {self.operations} operations>"


class _Launch(NamedTuple):
    inputs: list[Any]
    columns: list[Any]
    """With `zi` last."""
    q: Any
    stream: int


class Evaluator:
    """Computes `q` on every row. `plan` has the chunks that do it, and what they use."""

    def __init__(
        self,
        expression: Expression,
        n_bits: int,
        blowup_bits: int,
        device: str,
        chunk: int | None,
        algebra: bool,
        executor: Executor | None,
    ) -> None:
        self.rows = 1 << n_bits + blowup_bits
        with ExitStack() as until_handed_out:
            until_handed_out.enter_context(without_collection())
            with ThreadPoolExecutor(1) as thread:  # Starting the driver is mostly waiting.
                writing = thread.submit(source.row_kernel, expression.nodes, n_bits, blowup_bits, algebra)
                self._device = find_device(device)
                kernel = writing.result()
            self.device = self._device.name

            @cache
            def load_table() -> None:
                until_handed_out.close()
                self._load_table(kernel.table)

            sm = self._device.target.name
            build = partial(tune, kernel.program, sm, executor=executor, config=_CONFIG, meanwhile=load_table)
            try:
                self.plan = build(chunk)
            except NoAssembler:
                # The CPU has no registers to spill, and a GPU's driver assembles PTX itself.
                self.plan = build(SIZES[1])
            load_table()
        self._evaluate = self.plan.load(self.device)
        self._grid = self.rows // kernel.threads
        self._columns = kernel.columns
        self._uses_zi = any(node.kind == "Zi" for node in expression.nodes)
        self._counts = dict.fromkeys(INPUTS.values(), 0)
        for node in expression.nodes:
            if node.kind in INPUTS:
                self._counts[INPUTS[node.kind]] = max(self._counts[INPUTS[node.kind]], node.id + 1)

    def _load_table(self, table: Table) -> None:
        program = source.table_kernel()
        self._fill_table = vy.compile(program, _CONFIG, self.device)["air_fill_table"]
        self._recipes, self._levels = (vy.DeviceArray(array, self.device) for array in table.recipes())
        self._table_words = self._recipes.shape[0] * ENTRY_WORDS

    @untraced
    def __call__(self, *, out: Any = None, stream: object = None, **arrays: Any) -> Any:
        """`q`, of shape (3, rows): in `out`, or else in a new array of the kind that the columns are.

        Its keywords are `cm` and `const`, lists by id of arrays of shape (dim, rows); `zi`, of shape (rows,);
        and `challenges`, `publics`, `airvalues` and `airgroupvalues`, each of shape (count, 3). All hold
        uint64, and what the expression does not use may be left out.
        """
        inputs, columns, q, queue = self._prepare(arrays, out, stream)
        with vy.DeviceArray.empty(self._table_words, np.uint64, self.device, stream=queue) as table:
            evaluate = self._evaluate.bind(*columns, table, q, grid=self._grid, stream=queue)
            self._fill_table(self._recipes, self._levels, *inputs, table, grid=1, stream=queue)
            evaluate()
        return q

    @untraced
    def bind(self, *, out: Any = None, stream: object = None, **arrays: Any) -> Callable[[], Any]:
        """Checks a call once, and returns a function that makes it on what the arrays then hold."""
        inputs, columns, q, queue = self._prepare(arrays, out, stream)
        table = vy.DeviceArray.empty(self._table_words, np.uint64, self.device)
        fill = self._fill_table.bind(self._recipes, self._levels, *inputs, table, grid=1, stream=queue)
        evaluate = self._evaluate.bind(*columns, table, q, grid=self._grid, stream=queue)

        def run() -> Any:
            fill()
            evaluate()
            return q

        return run

    def _prepare(self, arrays: dict[str, Any], out: Any, stream: object) -> _Launch:
        keywords = ["cm", "const", "zi", *self._counts]
        for name in arrays:
            if name not in keywords:
                raise vy.LaunchError(
                    f"an evaluator takes no `{name}`", f"use {', '.join(keywords)}, out or stream"
                )
        columns = [self._column(arrays.get(kind), kind, id, dim) for kind, id, dim in self._columns]
        # The kernels never read what the expression does not use, so any array may stand there.
        given = [*columns, _checked(arrays.get("zi"), "zi", (self.rows,))] if self._uses_zi else columns
        inputs = [
            _input(arrays.get(name), name, count) if count else self._levels
            for name, count in self._counts.items()
        ]
        q = self._new_result(given) if out is None else _checked(out, "out", (3, self.rows))
        queue = stream_of([*given, q, *inputs], self._device, stream)
        return _Launch(inputs, given if self._uses_zi else [*columns, self._levels], q, queue)

    def _column(self, columns: Any, kind: str, id: int, dim: int) -> Any:
        if columns is not None and not isinstance(columns, (Sequence, Mapping)):
            shape = _shape(columns, kind)
            if len(shape) == 2 and kind == "const" and dim == 1 and id < shape[0]:
                return _checked(columns[id : id + 1], f"const[{id}]", (1, self.rows))
            if len(shape) != 3:
                fix = "pass a list by id of arrays of shape (dim, rows); air.columns makes one from sections"
                raise vy.LaunchError(
                    f"{kind} is one array of shape {shape}, in which {kind}[{id}] is not", fix
                )
        column = None
        with suppress(IndexError, KeyError):
            column = None if columns is None else columns[id]
        return _checked(column, f"{kind}[{id}]", (dim, self.rows))

    def _new_result(self, given: list[Any]) -> Any:
        shape = 3, self.rows
        like = next((array for array in given if not isinstance(array, np.ndarray)), None)
        if like is None:
            return np.empty(shape, np.uint64)
        return empty_like(like, shape, "uint64", self.device)

    def __repr__(self) -> str:
        return f"<Evaluator of {self.rows} rows on {self.device}>"


def _shape(array: Any, name: str) -> tuple[int, ...]:
    if array is None:
        raise vy.LaunchError(f"the expression uses {name}, which was not given", f"pass {name}")
    with suppress(AttributeError, TypeError, KeyError):
        return tuple(
            map(int, array.shape if hasattr(array, "shape") else array.__cuda_array_interface__["shape"])
        )
    raise vy.LaunchError(
        f"{name} is a {type(array).__name__}", "pass a NumPy array or a device array of uint64"
    )


def _checked(array: Any, name: str, wanted: tuple[int, ...]) -> Any:
    if (shape := _shape(array, name)) != wanted:
        raise vy.LaunchError(f"{name} has the shape {shape}, not {wanted}", "pass an array of that shape")
    if not str(dtype := getattr(array, "dtype", "uint64")).endswith("uint64"):
        raise vy.LaunchError(f"{name} holds {dtype}", "pass an array of uint64; view(uint64) copies nothing")
    return array


def _input(array: Any, name: str, count: int) -> Any:
    shape = _shape(array, name)
    return _checked(array, name, (max(count, shape[0]) if len(shape) == 2 else count, 3))
