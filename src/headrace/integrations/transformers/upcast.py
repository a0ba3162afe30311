"""Operators that most CPUs compute many times faster in fp32 than in 16 bits, casts included.

They are the products of eager attention (gpt-oss, Gemma 2) over a prompt, and the depthwise convolutions of linear
attention and Mamba layers (Qwen 3.5, Nemotron-H), which torch does one channel at a time in 16 bits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

FEWEST_ROWS = 4
"""With fewer queries, casting the keys and values costs more than it saves."""
MOST_VALUES = 1 << 20
"""Heads are multiplied together while their fp32 copies have no more elements than this."""


def is_depthwise(module: nn.Module) -> bool:
    return isinstance(module, nn.Conv1d) and module.groups == module.in_channels > 1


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
