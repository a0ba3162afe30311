"""Compares a kernel with torch's operators, on some rows of the first weight that it is to serve."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from headrace.quantization.kernels import operators
from headrace.quantization.kernels.triton.source import Product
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
    run: Callable[[Tensor, Tensor, Tensor], None],
    kernel: Product,
    segment: Segment,
    planes: Sequence[Tensor],
    order: Tensor,
) -> bool:
    """`run(x, out, bias)` must be within rounding of the fp64 result, wherever that is in the dtype's range."""
    device, dtype, limits = order.device, kernel.dtype, torch.finfo(kernel.dtype)
    stored = torch.empty(segment.rows, segment.columns, dtype=torch.float32, device=device)
    operators.dequantize(segment, planes, stored)
    weight = stored.cpu().double()[order.cpu().argsort()]
    weight = weight if kernel.transposed else weight.T
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(kernel.batch, len(weight), generator=generator, dtype=dtype, device="cpu")
    product, bound = x.double() @ weight, x.double().abs() @ weight.abs()
    bias = (product[0].nan_to_num(0, 0, 0) / 2).to(dtype)  # Of the products' size, so that it hides nothing.
    found = torch.full(product.shape, torch.nan, dtype=dtype, device=device)
    run(x.to(device), found, bias.to(device))
    expected = product + bias
    in_range = (expected.abs() < limits.max / 2) & (bound < torch.finfo(torch.float32).max / 256)
    # A minimum that is taken apart leaves an error even in a row of zeros, so the largest row sets the floor.
    allowed = limits.eps * expected.abs() + 1e-6 * bound.where(in_range, 0).max() + limits.tiny
    return bool(((found.cpu().double() - expected).abs() <= allowed)[in_range].all())
