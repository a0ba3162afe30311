"""Code that is derived from the descriptions of formats: compiled for a device, or else in torch's operators."""

import functools
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from headrace.quantization.kernels import operators
from headrace.quantization.matrix import Matrix, Segment
from headrace.quantization.rotation import rotate_exactly
from headrace.tensors.source import values_at_a_time

Group = tuple[Tensor, int, int]
"""An expert's packed bytes, and the first of its rows of activations and the one after the last."""


class Kernels(Protocol):
    """A module of compiled kernels. Each may decline, with False or None, and torch's operators do the work then."""

    def dequantize(self, segment: Segment, planes: Sequence[Tensor], out: Tensor, indexes: Tensor | None) -> bool: ...

    def linear(self, x: Tensor, matrix: Matrix, packed: Tensor, bias: Tensor | None) -> Tensor | None: ...

    def grouped_linear(self, x: Tensor, matrix: Matrix, groups: Sequence[Group], out: Tensor) -> Sequence[Group]:
        """Returns the groups that are left to do."""


@functools.cache
def compiled_for(device: torch.device) -> Kernels | None:
    """Imports a compiler, so it is not called before a packed weight is used."""
    if device.type == "cpu":
        from headrace.quantization.kernels import cpu

        return cpu
    if device.type == "cuda":
        from headrace.quantization.kernels import triton

        return triton
    return None


def dequantize(segment: Segment, planes: Sequence[Tensor], out: Tensor, indexes: Tensor | None = None) -> None:
    """Fills the contiguous 2-D `out` with the exact values of a segment's rows, or of those at `indexes`.

    `planes` has each plane's bytes from the segment's first line on, so `segment.offsets` is not used.
    """
    if size := segment.format.rotation:
        stored, step = segment.as_stored(), max(values_at_a_time(out.device) // 4 // segment.columns, 1)
        indexes = torch.arange(len(out), device=out.device) if indexes is None else indexes
        for rows, some in zip(out.split(step), indexes.split(step), strict=True):
            dequantize(stored, planes, values := torch.empty_like(rows, dtype=torch.float32), some)
            rows.copy_(rotate_exactly(values, size))
        return
    compiled = compiled_for(out.device)
    if compiled is None or not compiled.dequantize(segment, planes, out, indexes):
        operators.dequantize(segment, planes, out, indexes)
