"""A shorter call for plain linear layers, which wins back the time that a placeholder's `__torch_function__` takes.

It does what the layer's own call would do when there are no hooks, with the lease that `operators.py` keeps.
"""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from headrace import torch_private
from headrace.runtime.operators import Placeholder
from headrace.torch_private import CALL, has_hooks, tables

_FORWARD = nn.Linear.forward if nn.Linear.forward.__code__.co_qualname == "Linear.forward" else None
"""Torch's own, unless a library has replaced it already."""


def install(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if type(module) is nn.Linear and vars(module).get(CALL) is None and type(module.weight) is Placeholder:
            vars(module)[CALL] = partial(_call, weakref.ref(module))


def remove(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if getattr(vars(module).get(CALL), "func", None) is _call:
            del vars(module)[CALL]


@torch_private.transparent_to_compiler
def _call(reference: Any, *args: Any, **kwargs: Any) -> Any:
    module = reference()
    is_plain = type(module) is nn.Linear and nn.Linear.forward is _FORWARD and "forward" not in module.__dict__
    if kwargs or len(args) != 1 or not is_plain or torch.is_grad_enabled() or has_hooks(module):
        return torch_private.plain_call(module)(*args, **kwargs)
    parameters = tables(module)[0]
    if type(weight := parameters.get("weight")) is not Placeholder or "bias" not in parameters:
        return module.forward(*args)
    kept = weight._storage.views.get(id(weight))
    return functional.linear(args[0], kept[1] if kept and kept[0] is weight._layout else weight, parameters["bias"])
