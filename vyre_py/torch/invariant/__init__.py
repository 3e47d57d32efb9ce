"""`make_invariant`: converts a model, so that its bits depend on neither the batch, the run nor the device.

A converted module gets a subclass of its class, whose `forward` runs under `guard.Guard`. The guard sees each
PyTorch function that is called, and passes it, replaces it or refuses it.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations

from vyre_py import LaunchError
from vyre_py.torch.dense import Linear, linear
from vyre_py.torch.invariant.calls import guard_recomputation, guarded, unguarded

_EXACT_LAYERS = """
    Module Sequential Identity Flatten Unflatten Dropout Linear Embedding LayerNorm RMSNorm
    ReLU ReLU6 Hardtanh LeakyReLU GELU SiLU Sigmoid Tanh GLU Softmax LogSoftmax Softplus LogSigmoid
    CrossEntropyLoss MSELoss BCEWithLogitsLoss MultiheadAttention
    Transformer TransformerEncoder TransformerEncoderLayer TransformerDecoder TransformerDecoderLayer
"""
_EXACT_FORWARDS = {getattr(nn, name).forward for name in _EXACT_LAYERS.split()}


def _linear(self: nn.Module, input: Tensor) -> Tensor:
    """What the guard would make of the layer, in less time."""
    weight, bias = self.weight, self.bias  # A parametrization computes here, under the guard.
    with DisableTorchFunction():
        return linear(input, weight, bias, any_width=True)


def _own_linear(self: Linear, input: Tensor) -> Tensor:
    options: dict[str, Any] = {"tensor_cores": self.tensor_cores, "out_dtype": self.out_dtype}
    return linear(input, self.weight, self.bias, any_width=True, **options)


_REPLACEMENTS = {nn.Linear.forward: _linear, Linear.forward: _own_linear}


def make_invariant(model: nn.Module, *, trusted: Iterable[type[nn.Module]] = ()) -> nn.Module:
    """Converts the model in place and returns it. Its parameters and its state dict stay as they are.

    Raises `LaunchError`, and changes nothing, if it has a layer that is not known to be exact. The converted
    model raises it when it calls such an operator. Modules of the `trusted` classes run unchecked.
    """
    if not isinstance(model, nn.Module):
        raise LaunchError(f"make_invariant was given a {type(model).__name__}", "pass a torch.nn.Module")
    trusted = (trusted,) if isinstance(trusted, type) else tuple(trusted)
    if not all(isinstance(kind, type) for kind in trusted):
        raise LaunchError("`trusted` holds something that is no class", "pass classes, as in [nn.Conv2d]")
    if isinstance(model, trusted):
        fix = "trust a submodule that holds only the operator, or compute that outside the model"
        raise LaunchError("the whole model is trusted, so nothing would be converted", fix)
    modules = dict(model.named_modules())
    unchecked = {m for parent in modules.values() if isinstance(parent, trusted) for m in parent.modules()}
    problems = [
        f"`{name or 'the model'}` ({type(module).__name__}) {problem}"
        for name, module in modules.items()
        if module not in unchecked and (problem := _problem(module))
    ]
    if problems:
        fix = "replace those modules, or pass their classes as `trusted=[...]` to run them unchecked"
        raise LaunchError("\n  ".join(["the model was not converted:", *problems]), fix)

    checked = [module for module in modules.values() if module not in unchecked]
    libraries = {library for module in checked if (library := _library(type(module)))}
    for library in libraries:
        library.prepare(checked)
    guard_recomputation()
    for module in modules.values():
        if type(module).forward is not nn.Module.forward:
            kind = _converted(_original(module), module in unchecked, module is model)
            if is_parametrized(module):  # It has a class to itself, which must stay on top.
                type(module).__bases__ = (kind,)
            else:
                module.__class__ = kind
    return model


def _original(module: nn.Module) -> Any:
    kind = type_before_parametrizations(module)
    return vars(kind).get("_unconverted", kind)


def _library(kind: type[nn.Module]) -> ModuleType | None:
    """What knows more about the class. transformers is imported only for a model that comes from it."""
    if not any(base.__module__.startswith("transformers.") for base in kind.__mro__):
        return None
    from vyre_py.torch.invariant import hugging_face

    return hugging_face


def _problem(module: nn.Module) -> str | None:
    kind = _original(module)
    if isinstance(module, torch.jit.ScriptModule):
        return "is TorchScript, whose operators cannot be seen"
    if "forward" in vars(module):
        return "has a `forward` of its own, as from torch.compile or accelerate: convert it before that"
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "is lazy: run the model once before converting it"
    forward = kind.forward
    if forward.__module__.startswith("torch.nn.modules") and forward not in _EXACT_FORWARDS:
        operator = forward.__qualname__.partition(".")[0].strip("_").lower()
        return f"runs {operator}, which is not known to be exact"
    library = _library(kind)
    return library.problem(module, forward) if library else None


@cache
def _converted(kind: Any, is_trusted: bool, is_root: bool) -> Any:
    """A subclass under the same name, since libraries save that name and look things up by it."""
    forward = kind.forward
    if not is_trusted:
        library = _library(kind)
        forward = library.replacement(forward) if library else _REPLACEMENTS.get(forward, forward)

    def new(cls: Any, *args: Any, **kwargs: Any) -> Any:
        # `type(model)(config)` would be converted only at the top.
        return kind(*args, **kwargs) if cls is converted and (args or kwargs) else object.__new__(cls)

    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not converted:
            return kind.__reduce_ex__(self, protocol)
        return _unpickled, (kind, is_trusted, is_root), self.__getstate__()

    members = {
        "forward": wraps(kind.forward, updated=())((unguarded if is_trusted else guarded)(forward)),
        "__new__": new,
        "__reduce_ex__": reduce,
        "_unconverted": kind,
        **{name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")},
    }
    if is_root:  # The hooks of any other module run in its parent's `forward`.
        members["__call__"] = guarded(kind.__call__)
    converted = type(kind)(kind.__name__, (kind,), members)
    return converted


def _unpickled(kind: Any, is_trusted: bool, is_root: bool) -> nn.Module:
    """Users' pickles name this function, so it stays here with these arguments."""
    guard_recomputation()
    return object.__new__(_converted(kind, is_trusted, is_root))
