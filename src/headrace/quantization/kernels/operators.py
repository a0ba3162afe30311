"""Evaluates a format with torch's operators, on any device. Compiled kernels must give the same bits."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.backends import fp8
from headrace.quantization.description import OPERATORS, Expr, LookupTable, Plane
from headrace.quantization.matrix import Segment
from headrace.torch_private import outside_inference_mode

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def dequantize(segment: Segment, planes: Sequence[Tensor], out: Tensor, indexes: Tensor | None = None) -> None:
    """A few rows at a time, since each operation makes a tensor of their size."""
    step = max((1 << 18 if out.is_cpu else 1 << 21) // segment.columns, 1)
    for start in range(0, len(out), step):
        part = out[start : start + step]
        rows = torch.arange(start, start + len(part), device=out.device) if indexes is None else indexes[start:][:step]
        part.copy_(_Rows(segment, planes, rows).spread(segment.format.value.to_float(), 1))


class _Rows:
    """An expression's value is a 2-D tensor, with one element for each run of `span` columns, or a number."""

    def __init__(self, segment: Segment, planes: Sequence[Tensor], rows: Tensor) -> None:
        self.segment, self.planes, self.rows = segment, planes, rows + segment.first

    def spread(self, expr: Expr, span: int) -> Any:
        """The value, in a shape that broadcasts to one element for each run of `span` columns."""
        if expr.op == "constant":
            return expr.data
        if expr.is_static:
            return _static(expr, self.segment.columns, span if expr.span else 0, self.rows.device)
        value = self.evaluate(expr)
        if expr.span in (0, span):
            return value
        return value[:, :, None].expand(-1, -1, expr.span // span).flatten(1)[:, : -(-self.segment.columns // span)]

    def evaluate(self, expr: Expr) -> Any:
        if expr.op == "row":
            return (self.rows % expr.data).int()[:, None]
        if expr.op == "read":
            return self.read(expr)
        args = [self.spread(arg, expr.span) for arg in expr.args]
        if expr.op == "lookup":
            index = args[0] if expr.data.width == 1 else args[0] * expr.data.width + args[1]
            return _table(expr.data, index.device)[index]
        if expr.op == "float":
            return args[0].float()
        if expr.op == "round":
            return args[0].to(expr.data).float()
        if expr.op == "bitcast" and expr.data.itemsize == 1:  # Not every device has the fp8 dtypes.
            return fp8.decode(args[0].to(torch.uint8), expr.data, torch.float32)
        if expr.op == "bitcast":
            return args[0].to(_INTEGERS[expr.data.itemsize]).view(expr.data).float()
        if expr.op == "/":  # With a number for an operand, torch multiplies by a reciprocal, which rounds twice.
            args = [
                arg if isinstance(arg, Tensor) else torch.full((1, 1), arg, device=self.rows.device) for arg in args
            ]
        return OPERATORS[expr.op](*args)

    def read(self, expr: Expr) -> Tensor:
        (plane, size, signed), segment, device = expr.data, self.segment, self.rows.device
        data, pitch, length = (
            self.planes[plane.number],
            segment.pitches[plane.number],
            plane.line_bytes(segment.columns),
        )
        table = data.as_strided(((len(data) - length) // pitch + 1, length), (pitch, 1))
        lines = (self.rows // plane.rows - segment.first // plane.rows)[:, None]
        if len(expr.args) > 1:
            lines = self.spread(expr.args[1], expr.span).clamp(0, plane.lines - 1).long()
        places = _cells(plane, size, segment.columns, expr.span, device)
        at = self.spread(expr.args[0], expr.span)
        places = places + (at[:, :, None] if isinstance(at, Tensor) else at)
        if len(places) == 1 and lines.shape[1] == 1:
            found = table.index_select(0, lines[:, 0]).index_select(1, places.flatten())
        else:
            found = table[lines[:, :, None], places].flatten(1)
        if size == 1 and not signed:
            return found.int()
        value = found.flatten().view(_INTEGERS[size]).view(len(found), -1).int()
        return value & 0xFFFF if size == 2 and not signed else value


def _columns(columns: int, span: int) -> np.ndarray:
    return np.arange(0, columns, span or columns)


def _constant(values: np.ndarray, device: torch.device) -> Tensor:
    with outside_inference_mode():
        return torch.from_numpy(values.copy()).to(device)


@functools.lru_cache(maxsize=512)
def _static(expr: Expr, columns: int, span: int, device: torch.device) -> Tensor:
    return _constant(expr.at(_columns(columns, span)).astype(np.float32 if expr.is_float else np.int32)[None], device)


@functools.lru_cache(maxsize=512)
def _cells(plane: Plane, size: int, columns: int, span: int, device: torch.device) -> Tensor:
    """Where in a line the first `size` bytes of each run's cell are."""
    return _constant((_columns(columns, span) // plane.columns * plane.nbytes)[None, :, None] + np.arange(size), device)


@functools.cache
def _table(table: LookupTable, device: torch.device) -> Tensor:
    return _constant(table.values, device)
