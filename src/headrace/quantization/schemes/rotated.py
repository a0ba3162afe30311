"""ComfyUI's rotated int8 (ConvRot): groups of columns were multiplied by a Hadamard matrix that is its own inverse."""

import functools
from collections.abc import Sequence

import torch

from headrace.quantization.description import ALL
from headrace.quantization.packed import ByRows, aligned
from headrace.quantization.schemes.found import Found
from headrace.tensors.source import Source, values_at_a_time

_IN_CACHE = 1 << 16


class Rotated(ByRows):
    """Each value depends on a whole group of codes, which no `Format` can say. So products dequantize the weight."""

    packed = True
    size: int
    scale_dtype: torch.dtype

    @classmethod
    def of(cls, found: Found, block: tuple[int, int]) -> "Rotated":
        (rows, columns), size = found.sides("codes"), found.rotation
        if size not in [4**power for power in range(1, 8)] or columns % size:
            raise ValueError(f"is rotated in groups of {size}, which is no power of 4 that divides {columns}")
        if block[0] != ALL or found.tensors.keys() != {"codes", "scales"}:
            raise ValueError("is rotated, but has more than a scale for each row")
        lines = [(columns, 1), (found.dtype("scales").itemsize, block[1])]
        source = cls([found.source("codes"), found.source("scales")], lines, torch.float32, rows, columns)
        source.size, source.scale_dtype = size, found.dtype("scales")
        return source

    def cast(self, before: torch.dtype, after: torch.dtype) -> Source:
        if not (before == self.dtype == torch.float32 and after in (torch.bfloat16, torch.float16)):
            return super().cast(before, after)
        narrower = self.over(self.inputs)
        narrower.dtype, narrower.start, narrower.nbytes = after, self.start // 2, self.nbytes // 2
        return narrower

    def make_rows(self, out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        codes = inputs[0].view(torch.int8).view(out.shape)
        scales = aligned(inputs[1], self.scale_dtype).float()[:, None].expand(len(out), 1)
        step = max((_IN_CACHE if out.is_cpu else values_at_a_time(out.device)) // self.columns, 1)
        for rows, some_codes, some_scales in zip(out.split(step), codes.split(step), scales.split(step), strict=True):
            rows.copy_(_rotate(some_codes.float(), self.size).mul_(some_scales))


def _rotate(values: torch.Tensor, size: int) -> torch.Tensor:
    """The matrix is a Kronecker power, so products with its small factors do the same in far fewer operations.

    On codes every sum is exact, so the result is the same on every device, however the rows are divided.
    """
    apart = 1
    with torch.autocast(values.device.type, enabled=False):
        while apart < size:
            factor = _factor(min(size // apart, 16), values.device)
            mixed = values.view(-1, len(factor), apart).transpose(1, 2).reshape(-1, len(factor)) @ factor
            values = mixed.view(-1, apart, len(factor)).transpose(1, 2).reshape(values.shape)
            apart *= len(factor)
    return values


@functools.cache
def _factor(size: int, device: torch.device) -> torch.Tensor:
    four = 0.5 - torch.eye(4, dtype=torch.float32, device="cpu").flip(0)
    return (four if size == 4 else torch.kron(four, four)).to(device)
