"""Compares a kernel with torch's operators, on some rows of the first weight that it is to serve."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from headrace.quantization.kernels import operators
from headrace.quantization.kernels.triton_source import Product
from headrace.quantization.matrix import Segment

ROWS = 5
"""Not a power of two, so that a kernel's tail is tried too."""


def dequantizes(
    run: Callable[[Tensor, Tensor], None], segment: Segment, planes: Sequence[Tensor], dtype: torch.dtype
) -> bool:
    """`run(out, indexes)` must give the same values, and NaN in the same places."""
    indexes = torch.arange(ROWS, device=planes[0].device) * (segment.rows - 1) // (ROWS - 1)
    expected = torch.empty(ROWS, segment.columns, dtype=dtype, device=indexes.device)
    operators.dequantize(segment, planes, expected, indexes)
    run(found := torch.ones_like(expected), indexes)
    return torch.allclose(found.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


def multiplies(
    run: Callable[[Tensor, Tensor], None], kernel: Product, segment: Segment, planes: Sequence[Tensor]
) -> bool:
    """`run(x, out)` must be within rounding of the fp64 product, wherever that is in the dtype's range."""
    device, dtype, limits = planes[0].device, kernel.dtype, torch.finfo(kernel.dtype)
    weight = torch.empty(segment.rows, segment.columns, dtype=torch.float32, device=device)
    operators.dequantize(segment, planes, weight)
    weight = (weight if kernel.transposed else weight.T).cpu().double()
    x = torch.randn(kernel.batch, len(weight), generator=torch.Generator().manual_seed(0), dtype=dtype, device="cpu")
    run(x.to(device), found := torch.full((len(x), weight.shape[1]), torch.nan, dtype=dtype, device=device))
    expected, bound = x.double() @ weight, x.double().abs() @ weight.abs()
    in_range = (expected.abs() < limits.max / 2) & (bound < torch.finfo(torch.float32).max / 256)
    # A minimum that is taken apart leaves an error even in a row of zeros, so the largest row sets the floor.
    allowed = limits.eps * expected.abs() + 1e-6 * bound.where(in_range, 0).max() + limits.tiny
    return bool(((found.cpu().double() - expected).abs() <= allowed)[in_range].all())
