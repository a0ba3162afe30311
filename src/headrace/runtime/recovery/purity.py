"""Tells whether a call that failed has left any trace, so that it can be run again without repeating a side effect.

Whatever cannot be looked into is taken to have changed.
"""

import enum
import functools
import random
import types
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn

from headrace import torch_private
from headrace.runtime.memory.weights import placeholder_of
from headrace.runtime.model.inventory import SMALLEST_WEIGHT
from headrace.tensors.lazy import Lazy

STATELESS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Embedding)
_VALUES = (type(None), bool, int, float, str, slice, enum.Enum, torch.dtype, torch.device)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial, nn.Module)
_STANDARD = frozenset(vars(nn.Module())) | {torch_private.CALL, "_headrace"}
DEEPEST = 6


class _Unknowable(Exception):
    """Something may change without our seeing it, such as a cache object or a generator."""


@dataclass
class Before:
    """The state at the start of a call."""

    marks: list[Any] | None = None
    """None for a module that has no state."""
    restore_random: Sequence[Callable[[], object]] = ()
    copies: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()
    """Small buffers beside their values, since a write through `.data` bumps no version."""


def observe(module: nn.Module, arguments: object, device: torch.device) -> Before | None:
    if type(module) in STATELESS:
        return Before()
    if (marks := _marks(module, arguments)) is None:
        return None
    restore = [
        functools.partial(torch.set_rng_state, torch.get_rng_state()),
        functools.partial(random.setstate, random.getstate()),
        functools.partial(numpy.random.set_state, numpy.random.get_state()),
    ]
    if device.type != "cpu":
        api = torch.get_device_module(device)
        restore.append(functools.partial(api.set_rng_state, api.get_rng_state(device), device))
    small = (each for each in module.buffers() if _is_small(each))
    return Before(marks, restore, [(each, each.detach().clone()) for each in small])


def _is_small(buffer: torch.Tensor) -> bool:
    is_plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_meta
    return is_plain and buffer.nbytes < SMALLEST_WEIGHT


def rewind(module: nn.Module, arguments: object, before: Before | None) -> bool:
    """True if the call may be run again. The random state is then put back."""
    # Hooks and wrappers may have kept anything, and gradient checkpointing counts what a call saves.
    if before is None or any(torch_private.has_hooks(each) or "forward" in vars(each) for each in module.modules()):
        return False
    if before.marks is not None:
        if (module.training and torch.is_grad_enabled()) or before.marks != _marks(module, arguments):
            return False
        if not all(torch.equal(now.cpu(), then.cpu()) for now, then in before.copies):
            return False
        for restore in before.restore_random:
            restore()
    return True


def _marks(module: nn.Module, arguments: object) -> list[Any] | None:
    marks: list[Any] = []
    try:
        _mark((arguments,), marks, DEEPEST, may_look_inside=False)
        for each in module.modules():
            parameters, buffers, _ = torch_private.tables(each)
            attributes = [value for name, value in vars(each).items() if name not in _STANDARD]
            _mark((*attributes, *parameters.values(), *buffers.values()), marks, DEEPEST, may_look_inside=True)
    except _Unknowable:
        return None
    return marks


def _mark(values: Iterable[Any], marks: list[Any], depth: int, may_look_inside: bool) -> None:
    for value in values:
        if isinstance(value, _VALUES):
            marks.append(value)
        elif isinstance(value, torch.Tensor):
            marks += id(tensor := placeholder_of(value)), _writes(tensor)
        elif not depth:
            raise _Unknowable
        elif isinstance(value, tuple | list | set | deque | dict):
            marks.append(len(value))
            _mark(value.values() if isinstance(value, dict) else value, marks, depth - 1, may_look_inside)
        elif may_look_inside and (isinstance(value, _CODE) or type(value).__name__.endswith("Config")):
            marks.append(id(value))
        elif may_look_inside and hasattr(value, "__dict__") and not isinstance(value, torch.Generator | random.Random):
            _mark(vars(value).values(), marks, depth - 1, may_look_inside)
        else:
            raise _Unknowable


def _writes(tensor: torch.Tensor) -> int:
    if isinstance(tensor, Lazy):
        return tensor._cell.count_edits()
    if tensor.is_inference():  # It has no version to show a write.
        raise _Unknowable
    return torch_private.version_of(tensor)
