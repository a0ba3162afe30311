"""Parameters that keep their quantization in attributes, as those of bitsandbytes do."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from headrace.tensors.lazy import Lazy


def is_quantized(tensor: torch.Tensor) -> bool:
    """Their modules need only these attributes, and not the class. So a placeholder can stand in."""
    quantized = tensor.dtype == torch.int8 or getattr(tensor, "quant_state", None) is not None
    return quantized and type(tensor).__module__.startswith("bitsandbytes")


def _attributes(tensor: torch.Tensor, modules: Iterable[nn.Module]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    states = [state for module in modules if hasattr(state := getattr(module, "state", None), "__dict__")]
    for table in map(vars, (tensor, *states)):
        yield from ((table, name, value) for name, value in list(table.items()) if not isinstance(value, nn.Module))


def aliases(tensor: torch.Tensor, modules: Iterable[nn.Module]) -> list[tuple[dict[str, Any], str]]:
    """The attributes that are the parameter again under another name, and would keep its bytes in memory."""
    return [
        (table, name)
        for table, name, value in _attributes(tensor, modules)
        if type(value) is torch.Tensor and value.shape == tensor.shape and value.data_ptr() == tensor.data_ptr()
    ]


def follow(tensor: torch.Tensor, modules: Iterable[nn.Module], names: list[tuple[dict[str, Any], str]]) -> None:
    """Point the aliases at the parameter's new value, and take its scales to its device."""
    for table, name in names:
        table[name] = tensor.data
    for table, name, value in _attributes(tensor, modules):
        if hasattr(value, "to") and not isinstance(value, Lazy | type):
            moved = value.to(tensor.device)
            table[name] = value if moved is None else moved
