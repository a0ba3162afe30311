"""Moves between host and "GPU" when both are the CPU. On CUDA they copy, and scripts rely on that.

A storage remembers its side if a move or a factory made it. Following every operator would cost too much, so other
storages have no known side, and a move copies them.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headrace.redirect import legacy, private
from headrace.redirect.runtime import PORTABLE
from headrace.redirect.target import mapped, target
from headrace.torch_private import never_compiled

_DEVICES = {"cuda": torch.device("cpu"), "cpu": torch.device("cpu")}
"""What `torch.device` gives for each side. Only their identity tells them from each other and from `x.device`."""

_MOVES = dict.fromkeys((Tensor.to, Tensor.cuda, Tensor.cpu, Tensor.type, torch.as_tensor, torch.asarray))
_FACTORIES = dict.fromkeys(
    (torch.tensor, torch.empty, torch.zeros, torch.ones, torch.full, torch.arange, torch.rand, torch.randn)
)
WATCHED = _MOVES | _FACTORIES
UNSURE = "either"
"""Where a move to another tensor's device goes."""


def device_for(side: str) -> torch.device:
    return _DEVICES[side]


def side_named(device: Any) -> str | None:
    if isinstance(device, str) and device.partition(":")[0] == "cpu":
        return "cpu"
    if isinstance(device, torch.device) and device.type == "cpu":
        if torch.compiler.is_dynamo_compiling():
            return None
        return next((side for side, other in _DEVICES.items() if other is device), None)
    return "cuda" if mapped(device) is target() else None


def destination(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """The side that a call in `WATCHED` asks for, if it names one."""
    if func is Tensor.cuda:
        return "cuda"
    if func is Tensor.cpu:
        return "cpu"
    if func is Tensor.type:
        return "cuda" if legacy.cpu_twin(args[1] if len(args) > 1 else kwargs.get("dtype")) else None
    if func in _FACTORIES and torch.compiler.is_dynamo_compiling():
        return None
    device = args[1] if func is Tensor.to and len(args) > 1 else kwargs.get("device")
    if device is None and func in _FACTORIES and private.default_device() is None:
        return "cpu"
    side = side_named(device)
    if side is None and func in _MOVES and isinstance(device, (torch.device, Tensor)):
        return None if torch.compiler.is_dynamo_compiling() else UNSURE
    return side


def arrive(side: str, func: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
    """Makes the call, and copies its result if that still shares memory with the other side."""
    result = func(*args, **kwargs)
    source = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    if torch.compiler.is_dynamo_compiling():
        return result.clone() if result is source and type(result) in (Tensor, torch.nn.Parameter) else result
    if result is source:
        if not _crosses(result, side):
            if side != "cpu" and _side_of(result) == "cpu":
                _storage(result).headrace_side = None  # It now stands for both sides.
            return result
        result = result.to(result.device, copy=True)
    elif func in _MOVES and side == "cuda" and not isinstance(source, Tensor):
        result = result.clone()  # It may share an array's memory.
    if (storage := _storage(result)) is not None:
        storage.headrace_side = None if side == UNSURE else side
    return result


@never_compiled
def _crosses(tensor: Tensor, side: str) -> bool:
    known = _side_of(tensor)
    if known == side or (side == UNSURE and known != "cpu"):
        return False
    if torch.nn.parameter.is_lazy(tensor) or (caller := _caller()) == "headrace":
        return False
    if private.is_wrapper(tensor):  # Placeholders count as on the GPU. Moving a whole model must not load them.
        return side == "cpu" and caller not in PORTABLE
    if known and side != UNSURE:
        return True
    # A needless copy of a leaf would not get its gradient, and autograd forbids writing to the leaf anyway.
    return not (side != "cpu" and tensor.requires_grad and tensor.is_leaf and torch.is_grad_enabled())


def _side_of(tensor: Tensor) -> str | None:
    return getattr(_storage(tensor), "headrace_side", None)


def _storage(tensor: Tensor) -> Any:
    if private.is_wrapper(tensor):
        return None
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):  # It is sparse, batched or uninitialized.
        return None


def _caller() -> str:
    """The package that asked for the move."""
    frame = sys._getframe(3)
    while frame.f_back and frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
