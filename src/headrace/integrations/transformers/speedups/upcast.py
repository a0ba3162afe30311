"""Operators that most CPUs compute many times faster in fp32 than in 16 bits, casts included.

They are the products of eager attention (gpt-oss, Gemma 2) over a prompt; the depthwise convolutions of linear
attention and Mamba layers (Qwen 3.5, Nemotron-H), which torch does one channel at a time in 16 bits; and linear layers
whose packed weight no kernel can multiply (DeepSeek's `kv_b_proj` in GGUF, which gets the whole context each time).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from headrace.tensors.lazy import Lazy, real

FEWEST_ROWS = 4
"""With fewer, casting the other operand costs more than it saves."""
MOST_VALUES = 1 << 20
"""About the most elements of an operand or a result that are held in fp32 at a time."""

_unfused = WeakIdKeyDictionary()
"""For each weight that has been asked about, whether it is dequantized for a product."""


def helps(layer: nn.Module) -> bool:
    if isinstance(layer, nn.Conv1d):
        return layer.groups == layer.in_channels > 1
    return isinstance(layer, nn.Linear) and any(map(_is_unfused, layer.parameters(recurse=False)))


def _is_unfused(weight: Tensor) -> bool:
    if not isinstance(weight, Lazy) or weight.dim() != 2 or (packing := weight._storage.packed) is None:
        return False
    if weight not in _unfused:
        _unfused[weight] = packing.matrix(weight._layout) is None
    return bool(_unfused[weight])


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _Upcast():
        return function(*args, **kwargs)


class _Upcast(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.conv1d and args and args[0].element_size() == 2:
            out = func(*map(_float, args), **{name: _float(value) for name, value in kwargs.items()})
            return out.to(args[0].dtype)
        if func in (torch.matmul, Tensor.matmul) and not kwargs and _is_slow_product(*args):
            return _by_heads(*args)
        if func is nn.functional.linear and not kwargs and _is_slow_linear(*args):
            return _by_tiles(*args)
        return func(*args, **kwargs)


def _float(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value


def _is_slow_product(left: Tensor, right: Tensor) -> bool:
    """Not with gradients, for which the fp32 copies would be kept."""
    by_heads = left.dim() == 4 and left.shape[:2] == right.shape[:-2] and left.shape[2] >= FEWEST_ROWS
    is_narrow = left.dtype == right.dtype and left.element_size() == 2
    return by_heads and is_narrow and not (left.requires_grad or right.requires_grad)


def _by_heads(left: Tensor, right: Tensor) -> Tensor:
    """Some heads at a time, so that the scores are never there whole in fp32."""
    _, heads, rows, inner = left.shape
    out = left.new_empty(*left.shape[:-1], columns := right.shape[-1])
    step = max(MOST_VALUES // max(rows * inner + (rows + inner) * columns, 1), 1)
    for sequence in range(len(left)):
        for first in range(0, heads, step):
            some = sequence, slice(first, first + step)
            out[some] = left[some].float() @ right[some].float()
    return out


def _is_slow_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if bias is not None or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not _is_unfused(weight):
        return False
    return x.dtype == weight.dtype and x.element_size() == 2 and x.shape[:-1].numel() >= FEWEST_ROWS


def _by_tiles(x: Tensor, weight: Tensor, bias: None = None) -> Tensor:
    out, wide = x.new_empty(*x.shape[:-1], len(weight)), x.float()
    step = max(MOST_VALUES // max(x.shape[-1], x.shape[:-1].numel()), 256)
    for part, tile in zip(out.split(step, -1), real(weight).split(step), strict=True):
        part.copy_(nn.functional.linear(wide, tile.float()))
    return out
