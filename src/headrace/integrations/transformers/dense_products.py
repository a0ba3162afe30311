"""Products of several rows with 16-bit weights, on a CPU that has no instructions for 16-bit floats.

There, torch multiplies each row by itself, so that thirty rows take thirty times as long as one. The kernels for packed
weights convert each value once for all rows. The sums are in float32 either way, and only their order differs.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from headrace.quantization import products
from headrace.quantization.matrix import Matrix, Segment
from headrace.quantization.packed import halves_format
from headrace.runtime.attach import engine_of
from headrace.tensors.lazy import is_packed, real

SMALLEST_WEIGHT = 1 << 18
"""In elements. For less, a call of the kernels costs more than it saves."""
_HALVES = (torch.bfloat16, torch.float16)


def are_slow(model: Any) -> bool:
    """Whether `ByKernels` would help this model, and its options allow that."""
    if model.device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX2":
        return False
    # Watching every call costs a tenth of a pass, which a model with only packed matrices would never win back.
    has_dense = any(_is_dense(module.weight) for module in model.modules() if isinstance(module, torch.nn.Linear))
    return has_dense and ((engine := engine_of(model)) is None or engine.options.fused)


class ByKernels(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_linear = func is linear and not kwargs and not torch.compiler.is_compiling()
        if is_linear and args[0].dtype == args[1].dtype and args[0].numel() and _is_dense(args[1]):
            return _multiply(*args)
        return func(*args, **kwargs or {})


def bind_layers(model: Any) -> None:
    """The same without watching every call, for good. Only for modules that nobody else uses, as a draft's are."""
    for layer in model.modules() if are_slow(model) else ():
        if type(layer) is torch.nn.Linear and _is_dense(layer.weight):
            vars(layer)["forward"] = functools.partial(_multiply, weight=layer.weight, bias=layer.bias)


def _is_dense(weight: Tensor) -> bool:
    is_matrix = weight.dim() == 2 and weight.numel() >= SMALLEST_WEIGHT and weight.is_contiguous()
    is_ordinary = not hasattr(weight, "__tensor_flatten__") and not is_packed(weight)
    return is_matrix and is_ordinary and weight.dtype in _HALVES


@functools.cache
def _matrix(rows: int, columns: int, dtype: torch.dtype) -> Matrix:
    return Matrix((Segment(halves_format(dtype), rows, columns, 0, (0,)),), dtype)


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    data = real(weight).detach().view(-1).view(torch.uint8)
    return products.linear(x, _matrix(*weight.shape, weight.dtype), data, None if bias is None else real(bias))
