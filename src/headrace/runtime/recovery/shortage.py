"""Running out of memory in the middle of a pass: recognising it, the last resort, and the error if all fails."""

import re
import traceback
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from headrace.errors import BudgetError
from headrace.planning.sizes import format_size, parse_size
from headrace.tensors.lazy import Lazy
from headrace.torch_private import CALL, tree_map_only

LARGEST_FOR_CPU = 64 << 20

_WANTED = re.compile(r"allocate (\d+(?:\.\d+)? ?(?:[KMG]iB|bytes))", re.IGNORECASE)


class ActivationsError(BudgetError, torch.OutOfMemoryError):
    """Activations do not fit even beside the fewest weights."""


def bytes_wanted(error: BaseException) -> int | None:
    """The size of the allocation that failed, or 1 if it is not given. None for any other kind of error."""
    text = str(error)
    ran_out = any(sign in text for sign in ("out of memory", "can't allocate memory", "not enough memory"))
    if isinstance(error, ActivationsError) or not (ran_out or isinstance(error, torch.OutOfMemoryError | MemoryError)):
        return None
    return max(parse_size("", found[1]).nbytes, 1) if (found := _WANTED.search(text)) else 1


def explain(device: torch.device, option: str, weights: int, others: int, wanted: int) -> ActivationsError:
    more = f", and {format_size(wanted)} more was asked for" if wanted > 1 else ""
    return ActivationsError(
        f"Out of memory on {device}, though no more weights can be shed. Weights take {format_size(weights)}. "
        f"Activations and other tensors take {format_size(others)}{more}. Try a smaller batch, resolution or length, "
        "a tiled VAE (vae.enable_tiling()), a 16-bit dtype, torch.no_grad(), fewer modules in keep=, "
        "or closing other programs.",
        option,
        weights,
    )


def small_culprit(error: BaseException, ours: Container[nn.Module]) -> nn.Module | None:
    """The module in which the error arose, if it streams nothing and is small enough to compute on the CPU."""
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = next((caller for caller in reversed(callers) if isinstance(caller, nn.Module)), None)
    if module is None or module not in ours or vars(module).get(CALL) or next(module.children(), None) is not None:
        return None
    tensors = [*module.parameters(), *module.buffers()]
    is_small = sum(tensor.nbytes for tensor in tensors) <= LARGEST_FOR_CPU
    return module if is_small and not any(isinstance(tensor, Lazy) for tensor in tensors) else None


def call_on_cpu(module: nn.Module, device: torch.device, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def to_cpu(value: torch.Tensor | torch.device) -> Any:
        return value.cpu() if isinstance(value, torch.Tensor) else torch.device("cpu")

    state = {name: tensor.cpu() for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    args, kwargs = tree_map_only((torch.Tensor, torch.device), to_cpu, (args, kwargs))
    gate = vars(module).pop(CALL)
    try:
        result = torch.func.functional_call(module, state, args, kwargs)
    finally:
        vars(module)[CALL] = gate
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), result)
