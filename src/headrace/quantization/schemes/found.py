"""The tensors that a scheme has found for one weight, and the pieces of a format that all layouts share."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from headrace.errors import CheckpointError
from headrace.quantization.description import ALL, Expr, Format, Plane
from headrace.quantization.packed import Packed
from headrace.quantization.rotation import SIZES
from headrace.quantization.schemes.config import Stated
from headrace.tensors.assemble import copy_as
from headrace.tensors.layout import CPU, Layout
from headrace.tensors.lazy import from_source, recipe_of
from headrace.tensors.source import Source
from headrace.tensors.spill import Spill

_USUAL_BLOCK = 128

_format = functools.cache(Format)
"""A format works out its planes once, and a model may have thousands of weights in it."""


@dataclass
class Found:
    """Whatever does not fit raises an error whose text can follow the weight's name."""

    name: str
    tensors: Mapping[str, torch.Tensor]
    """By role."""
    stated: Stated
    spill: Spill
    rotation: int = 0
    """The size of the groups of columns that were rotated before quantizing, if any were."""
    inputs: list[Source] = field(default_factory=list, init=False)
    """Those of the planes so far."""

    def shape(self, role: str) -> tuple[int, ...]:
        return tuple(self.tensors[role].shape)

    def sides(self, role: str) -> tuple[int, int]:
        if len(shape := self.shape(role)) != 2:
            raise ValueError(f"has {role} of shape {shape}, which is no matrix")
        return shape[0], shape[1]

    def expect(self, role: str, *shape: int) -> None:
        if self.shape(role) != shape:
            raise ValueError(f"has {role} of shape {self.shape(role)} where {shape} is needed")

    def dtype(self, role: str) -> torch.dtype:
        """As it is read. Formats have no fp64."""
        return torch.float32 if (dtype := self.tensors[role].dtype) == torch.float64 else dtype

    def source(self, role: str) -> Source:
        """The tensor's bytes in row-major order. What is only in memory goes to a file."""
        tensor, dtype = self.tensors[role], self.dtype(role)
        if recipe := recipe_of(tensor):
            return copy_as(recipe, Layout.row_major(dtype, tensor.shape))
        values = tensor.detach().to(dtype).clone(memory_format=torch.contiguous_format)
        return self.spill.write([values.view(-1).view(torch.uint8)])

    def values(self, role: str) -> torch.Tensor:
        """Read now, so only for small tensors."""
        return self.source(role).read().clone().view(self.dtype(role))

    def plane(self, of: str | Source, nbytes: int, columns: int = 1, rows: int = 1, lines: int = 1) -> Plane:
        """The format's next plane, from a role's tensor or from another source."""
        self.inputs.append(self.source(of) if isinstance(of, str) else of)
        return Plane(len(self.inputs) - 1, nbytes, columns, rows, lines)

    def number(self, role: str, columns: int = 1, rows: int = 1) -> Expr:
        """The element of a tensor that has one for every `rows` by `columns` values. Scales in uint8 are exponents."""
        dtype = torch.float8_e8m0fnu if self.dtype(role) == torch.uint8 else self.dtype(role)
        plane = self.plane(role, dtype.itemsize, columns, rows)
        return plane.real(dtype) if dtype.is_floating_point else plane.integer(0, dtype.itemsize, signed=True)

    def block(self, shape: Sequence[int], grid: Sequence[int]) -> tuple[int, int]:
        """The columns and rows that share a scale, given the shapes of the weight and of its scales."""
        if math.prod(grid) == 1:
            return ALL, ALL
        if shape and math.prod(grid) == grid[0] == shape[0]:
            return ALL, 1
        if not len(shape) == len(grid) == 2:
            raise ValueError(f"of shape {tuple(shape)} has scales of shape {tuple(grid)}")
        columns, rows = (_side(shape[dim], grid[dim], {block[dim] for block in self.stated.blocks}) for dim in (1, 0))
        return columns, rows

    def weight(self, value: Expr, shape: Sequence[int], columns: int | None = None) -> torch.Tensor:
        """The lazy fp32 tensor whose values are `value`."""
        columns = columns or shape[-1]
        if self.rotation and (self.rotation not in SIZES or len(shape) != 2 or columns % self.rotation):
            raise ValueError(f"of shape {tuple(shape)} is rotated in groups of {self.rotation}")
        form = _format(self.name, value, rotation=self.rotation)
        source = Packed(self.inputs, form, columns, math.prod(shape) // columns)
        return from_source(source, Layout.row_major(torch.float32, shape), CPU, self.spill)


def _side(size: int, count: int, stated: set[int]) -> int:
    """How many rows or columns share a scale. The last block may be short, so their count does not always tell."""
    if count in (1, size):
        return ALL if count == 1 else 1
    likely = {*stated, *(2**power for power in range(16)), size // count * (size % count == 0)}
    fitting = {block for block in likely if block > 0 and -(-size // block) == count}
    # In a model of mixed precision, the config's size is that of some layers only.
    choices = sorted(fitting & (stated or {_USUAL_BLOCK}) or fitting)
    if len(choices) == 1:
        return choices[0]
    if not choices:
        raise ValueError(f"has {count} scales along a side of {size}")
    raise CheckpointError(
        f"has {count} scales along a side of {size}, for blocks of {' or '.join(map(str, choices))}. "
        "Put its config.json beside it, whose quantization_config says which."
    )
