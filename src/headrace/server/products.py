"""Products of many rows on a CPU that has no instructions for 16-bit floats.

There, torch multiplies each row by itself, so that thirty rows take thirty times as long as one. Converting a tile of
the weight to float32 once serves them all. The sums are in float32 either way, and only their order differs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from headrace.tensors.lazy import is_packed, real

FEWEST_ROWS = 4
TILE_ELEMENTS = 1 << 19


def are_slow(model: Any) -> bool:
    is_narrow = model.dtype in (torch.bfloat16, torch.float16)
    # Watching every call costs a tenth of a pass, which a model with only packed matrices would never win back.
    weights = (module.weight for module in model.modules() if isinstance(module, torch.nn.Linear))
    has_dense = any(weight.numel() >= TILE_ELEMENTS and not is_packed(weight) for weight in weights)
    return is_narrow and has_dense and model.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2"


class InFloat32(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is linear and not kwargs:
            rows, weight = args[:2]
            is_plain = weight.ndim == 2 and weight.dtype == rows.dtype != torch.float32 and not is_packed(weight)
            if is_plain and rows.numel() >= FEWEST_ROWS * rows.shape[-1]:
                return _by_tiles(*args)
        return func(*args, **kwargs or {})


def _by_tiles(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    weight, bias = real(weight), None if bias is None else real(bias).float()
    rows, out = x.flatten(0, -2).float(), x.new_empty(*x.shape[:-1], len(weight))
    step = max(TILE_ELEMENTS // weight.shape[1], 64)
    tile = rows.new_empty(step, weight.shape[1])
    for start in range(0, len(weight), step):
        part = weight[start : start + step]
        product = tile[: len(part)].copy_(part) @ rows.T
        if bias is not None:
            product += bias[start : start + step, None]
        out.view(len(rows), -1)[:, start : start + step] = product.T
    return out
