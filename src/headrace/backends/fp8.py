"""fp8 on a device that has no such dtype: the bytes index a table of their 256 values."""

import functools

import torch

from headrace.torch_private import outside_inference_mode

PIECE = 1 << 22
"""Codes decoded at a time. An index takes four bytes for each, which for a whole weight would outweigh the result."""


def decode(codes: torch.Tensor, fp8: torch.dtype, dtype: torch.dtype) -> torch.Tensor:
    """What `codes.view(fp8).to(dtype)` gives, on the device of the uint8 tensor `codes`."""
    table = _table(fp8, dtype, codes.device)
    order = sorted(range(codes.ndim), key=codes.stride, reverse=True)  # The result keeps the order in memory.
    values = torch.empty_permuted(codes.shape, order, dtype=dtype, device=codes.device)
    sources, targets = codes.permute(order).reshape(-1), values.permute(order).view(-1)
    for source, target in zip(sources.split(PIECE), targets.split(PIECE), strict=True):
        target.copy_(table[source.int()])
    return values


@functools.cache
def _table(fp8: torch.dtype, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    with outside_inference_mode():
        return torch.arange(256, dtype=torch.uint8, device="cpu").view(fp8).to(dtype).to(device)
