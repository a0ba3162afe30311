"""Tells whether a call that failed has left any trace, so that it can be run again without repeating a side effect.

Whatever cannot be looked into is taken to have changed. The user's own code is followed to the globals, closures and
class attributes that it names. Installed libraries are trusted to keep their state in their modules.
"""

import enum
import functools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn

from headrace import torch_private
from headrace.runtime.model.binding import placeholder_of
from headrace.runtime.model.inventory import SMALLEST_WEIGHT
from headrace.tensors.lazy import Lazy

STATELESS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Embedding)
_VALUES = (type(None), bool, int, float, str, slice, enum.Enum, torch.dtype, torch.device)
_CODE: tuple[type, ...] = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.ModuleType,
    nn.Module,
)
_CODE += (functools.partial, property, staticmethod, classmethod)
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
    small = (buffer for buffer in module.buffers() if _is_small(buffer))
    return Before(marks, restore, [(buffer, buffer.detach().clone()) for buffer in small])


def _is_small(buffer: torch.Tensor) -> bool:
    is_plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_meta
    return is_plain and buffer.nbytes < SMALLEST_WEIGHT


def rewind(module: nn.Module, arguments: object, before: Before | None) -> bool:
    """True if the call may be run again. The random state is then put back."""
    # Hooks and wrappers may have kept anything, and gradient checkpointing counts what a call saves.
    if before is None or any(torch_private.has_hooks(inner) or "forward" in vars(inner) for inner in module.modules()):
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
    marks = _Marks()
    try:
        marks.add((arguments,), DEEPEST, may_look_inside=False)
        for inner in module.modules():
            parameters, buffers, _ = torch_private.tables(inner)
            attributes = [value for name, value in vars(inner).items() if name not in _STANDARD]
            marks.add((type(inner), *attributes, *parameters.values(), *buffers.values()), DEEPEST)
    except (_Unknowable, ValueError):  # The second is for a closure whose variable has no value yet.
        return None
    return marks.found


class _Marks:
    def __init__(self) -> None:
        self.found: list[Any] = []
        self._followed: set[int] = set()

    def add(self, values: Iterable[Any], depth: int, may_look_inside: bool = True) -> None:
        for value in values:
            if isinstance(value, _VALUES):
                self.found.append(value)
            elif isinstance(value, torch.Tensor):
                self.found += id(tensor := placeholder_of(value)), _writes(tensor)
            elif not depth:
                raise _Unknowable
            elif isinstance(value, tuple | list | set | deque | dict):
                self.found.append(len(value))
                self.add(value.values() if isinstance(value, dict) else value, depth - 1, may_look_inside)
            elif not may_look_inside or isinstance(value, torch.Generator | random.Random):
                raise _Unknowable
            elif isinstance(value, _CODE) or type(value).__name__.endswith("Config"):
                self.found.append(id(value))
                if id(value) not in self._followed:
                    self._followed.add(id(value))
                    self.add(_named_by(value), DEEPEST)
            elif hasattr(value, "__dict__"):
                self.add((type(value), *vars(value).values()), depth - 1)
            else:
                raise _Unknowable


def _named_by(code: Any) -> Iterator[Any]:
    """What a class or a function of the user's can reach without being given it."""
    if isinstance(code, functools.partial):
        yield from (code.func, code.args, code.keywords)
    elif isinstance(code, property):
        yield code.fget
    elif isinstance(code, types.MethodType | staticmethod | classmethod):
        yield from (code.__func__, getattr(code, "__self__", None))
    elif isinstance(code, type) and not _is_installed(code.__module__):
        yield from code.__bases__
        yield from (value for name, value in vars(code).items() if callable(value) or not name.startswith("__"))
    elif isinstance(code, types.FunctionType) and not _is_installed(code.__module__):
        names = _names_in(code.__code__)
        named = [code.__globals__[name] for name in names if name in code.__globals__]
        named += (cell.cell_contents for cell in code.__closure__ or ())
        yield from (*named, code.__defaults__, code.__kwdefaults__, getattr(code, "__wrapped__", None))
        for module in named:
            if isinstance(module, types.ModuleType) and not _is_installed(module.__name__):
                yield from (vars(module)[name] for name in names if name in vars(module))


def _names_in(code: types.CodeType) -> list[str]:
    nested = (inner for inner in code.co_consts if isinstance(inner, types.CodeType))
    return [*code.co_names, *(name for inner in nested for name in _names_in(inner))]


@functools.cache
def _is_installed(module_name: str | None) -> bool:
    path = getattr(sys.modules.get(module_name or ""), "__file__", None) or ""
    is_standard = str(module_name).partition(".")[0] in sys.stdlib_module_names
    return is_standard or "site-packages" in path or "dist-packages" in path


def _writes(tensor: torch.Tensor) -> int:
    if isinstance(tensor, Lazy):
        return tensor._storage.count_edits()
    if tensor.is_inference():  # It has no version to show a write.
        raise _Unknowable
    return torch_private.version_of(tensor)
