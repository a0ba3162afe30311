"""Kernels for the CPU, compiled with LLVM from the description of a format when it is first used."""

import ctypes
import functools
import struct
import threading
from array import array
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from headrace.quantization.description import Format
from headrace.quantization.kernels import Group
from headrace.quantization.kernels.cpu import compiler, decode, jobs
from headrace.quantization.kernels.cpu.compiler import Target, kernel
from headrace.quantization.kernels.cpu.decode import MOST_TOKENS, PLAN, STEP, Shape
from headrace.quantization.matrix import Matrix, Segment

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MOST_FUSED = 12
"""Up to this many tokens, a product is fused. With more, it pays to dequantize tiles."""
SCRATCH_BYTES = 16 << 20
MOST_TILES = 64
"""Each thread has one in the scratch memory."""
SMALLEST_TASK = 1 << 16
"""In weights. Less is not worth waking a thread."""

_pack_job = struct.Struct(f"{len(jobs.ARGUMENTS)}q").pack
_pack_group = struct.Struct(f"{len(jobs.GROUP)}q").pack


def _round_up(count: int, step: int) -> int:
    return -(-count // step) * step


class _Scratch:
    """Working memory. The system gives it pages only as they are first used."""

    size = address = 0

    def reserve(self, nbytes: int) -> int:
        if nbytes > self.size:
            self.memory = np.zeros(max(nbytes, SCRATCH_BYTES) + 64, np.uint8)
            self.size, self.address = len(self.memory) - 64, _round_up(self.memory.ctypes.data, 64)
        return self.address


class _Threads(threading.local):
    """Kernels run without the interpreter's lock, so each thread that calls them needs its own memory."""

    def __init__(self) -> None:
        self.scratch = _Scratch()


_threads = _Threads()


@functools.cache
def _job(write: Callable[..., None], target: Target, *args: object) -> Callable[[bytes], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(kernel(write, target, *args))


def _plan(segment: Segment, offsets: Sequence[int], **fields: int) -> "array[int]":
    fields |= {"rows": segment.rows, "columns": segment.columns, "first": segment.first}
    for number, (offset, pitch) in enumerate(zip(offsets, segment.pitches, strict=True)):
        fields |= {f"offset{number}": offset, f"pitch{number}": pitch}
    fields["parallel_for"] = compiler.parallel_for()
    return array("q", [fields.get(name, 0) for name in PLAN])


@functools.cache
def _shape(format: Format, columns: int, target: Target | None, use: decode.Use = "in order") -> Shape | None:
    return target and decode.shape_for(format, columns, target, use)


class _Product:
    """A segment of a matrix, for activations of one dtype. Each kernel is compiled when it is first needed."""

    def __init__(self, matrix: Matrix, start: int, segment: Segment, dtype: torch.dtype, target: Target) -> None:
        self.target, self.dtype, self.transposed, self.format = target, dtype, matrix.transposed, segment.format
        self.outputs, self.inputs = (segment.columns, segment.rows) if self.transposed else segment[1:3]
        uses = ("integers" if dtype.itemsize == 2 else "floats", "in order" if self.transposed else "floats")
        self.shape, self.tile_shape = (cast(Shape, _shape(self.format, segment.columns, target, use)) for use in uses)
        self.token_bytes = _round_up(self.shape.token_bytes(segment.columns), 64)
        self.order = array("i", b"" if self.transposed else matrix.order or b"")[start : start + segment.rows]
        self.places = np.asarray(self.order) if self.order else slice(start, start + segment.rows)
        order = self.order.buffer_info()[0] if self.order else 0
        self.plan = _plan(
            segment, segment.offsets, start=start, order=order, outputs=matrix.shape[0], token_bytes=self.token_bytes
        )
        self.address = self.plan.buffer_info()[0]
        self.least_rows = _round_up(SMALLEST_TASK // self.inputs + 1, 8)
        self.ready: set[int] = set()
        """The numbers of tokens for which the fused kernels are in the plan."""

    def multiply(self, x: Tensor, groups: Sequence[Group], out: Tensor, bias: int) -> None:
        few: list[Group] = []
        records, nbytes, most, many = b"", 0, 0, []
        for group in groups:
            packed, start, end = group
            if (count := end - start) not in self.ready and not self._compile_fused(count):
                many.append(group)
                continue
            if nbytes > SCRATCH_BYTES * 3 // 4:
                self._fused(x, few, out, bias, records, nbytes, most)
                records, nbytes, few = b"", 0, []
            few.append(group)
            records += _pack_group(packed.data_ptr(), start, end, nbytes)
            nbytes, most = nbytes + count * self.token_bytes, max(most, count)
        if few:
            self._fused(x, few, out, bias, records, nbytes, most)
        if many:
            self._tiled(x, many, out, bias)

    def _compile_fused(self, count: int) -> bool:
        if self.transposed or not 0 < count <= MOST_FUSED:
            return False
        self.fused_job = _job(jobs.write_fused, self.target, self.dtype)
        self.plan[PLAN.index("prepare")] = kernel(decode.write_prepare, self.target, self.dtype, self.shape)
        for tokens in {min(count, MOST_TOKENS), count % MOST_TOKENS} - {0}:
            dot = kernel(decode.write_dot, self.target, self.format, self.shape, tokens)
            self.plan[PLAN.index(f"dot{tokens}")] = dot
        self.ready.add(count)
        return True

    def _fused(
        self, x: Tensor, groups: Sequence[Group], out: Tensor, bias: int, records: bytes, nbytes: int, most: int
    ) -> None:
        scratch, threads, count = _threads.scratch, torch.get_num_threads(), len(groups)
        chunk = max(self.outputs * count // (64 * threads) * 8, self.least_rows)
        tensors = x.data_ptr(), out.data_ptr(), bias
        memory = scratch.reserve(nbytes)
        if self.fused_job(_pack_job(self.address, *tensors, count, most, chunk, memory, threads) + records):
            # Some sum is not finite. Whether it is NaN depends on how its terms are grouped, so ask the exact weights.
            finite = out.view(-1, out.shape[-1])[:, self.places].isfinite()
            self._tiled(x, [group for group in groups if not finite[group[1] : group[2]].all()], out, bias)

    def _tiled(self, x: Tensor, groups: Sequence[Group], out: Tensor, bias: int) -> None:
        """As many tokens at a time as the scratch memory has room for."""
        threads, sums_bytes = min(torch.get_num_threads(), MOST_TILES), jobs.sums_bytes(self.transposed)
        per_lane = jobs.inputs_per_lane(self.target, self.dtype, self.transposed)
        panel, token_bytes = self.target.lanes // 2, 4 * self.inputs // per_lane
        room = (SCRATCH_BYTES - threads * jobs.TILE_BYTES) // (token_bytes + threads * sums_bytes)
        limit = max(min(room, 512) // panel, 1) * panel
        pieces = [(data, at, min(at + limit, end)) for data, start, end in groups for at in range(start, end, limit)]
        if pieces and not self.plan[place := PLAN.index("dequantize")]:
            self.tiled_job = _job(jobs.write_tiled, self.target, self.dtype, self.transposed, self.tile_shape.order)
            self.plan[place] = kernel(decode.write_dequantize, self.target, self.format, self.tile_shape, per_lane == 2)
        while pieces:
            batch, tokens = [], 0
            while pieces and tokens + (padded := _round_up(pieces[-1][2] - pieces[-1][1], panel)) <= limit:
                batch.append((*pieces.pop(), tokens))
                tokens += padded
            most = max(end - start for _, start, end, _ in batch)
            own = threads * (jobs.TILE_BYTES + _round_up(most, panel) * sums_bytes)
            records = b"".join(_pack_group(data.data_ptr(), *span, own + at * token_bytes) for data, *span, at in batch)
            share = _round_up(self.outputs * len(batch) // (8 * threads) + 1, 2 * jobs.SUMS)
            chunk = STEP if self.transposed else min(share, jobs.TILE_ROWS)
            tensors, memory = (x.data_ptr(), out.data_ptr(), bias), _threads.scratch.reserve(own + tokens * token_bytes)
            self.tiled_job(_pack_job(self.address, *tensors, len(batch), most, chunk, memory, threads) + records)


def _products(matrix: Matrix, dtype: torch.dtype) -> list[_Product]:
    """Empty if the kernels cannot multiply by this matrix."""
    target, found = compiler.host(), []
    fits = all(_shape(segment.format, segment.columns, target) for segment in matrix.segments)
    if target and fits and dtype in DTYPES and not (matrix.transposed and len(matrix.segments) > 1):
        found = [_Product(matrix, start, segment, dtype, target) for start, segment in matrix.placed()]
    matrix.prepared["cpu", dtype] = found
    return found


def _multiply(x: Tensor, matrix: Matrix, groups: Sequence[Group], out: Tensor, bias: int) -> bool:
    if (products := matrix.prepared.get(("cpu", x.dtype))) is None:
        products = _products(matrix, x.dtype)
    for packed, _, _ in groups:
        if not packed.is_cpu or packed.nbytes < matrix.nbytes:
            raise ValueError(
                f"{matrix.nbytes:,} bytes on the CPU are needed, not {packed.nbytes:,} on {packed.device}."
            )
    if products and matrix.transposed and (order := matrix.order_on(x.device)) is not None:
        x = x.index_select(-1, order)
    for product in products:
        product.multiply(x, groups, out, bias)
    return bool(products)


def linear(x: Tensor, matrix: Matrix, packed: Tensor, bias: Tensor | None) -> Tensor | None:
    outputs, inputs = matrix.shape
    shape = [*x.shape]
    shape[-1] = outputs
    out = x.new_empty(*shape)
    if bias is not None and (
        bias.dtype != x.dtype or bias.stride() != (1,) or bias.numel() != outputs or not bias.is_cpu
    ):
        bias = bias.to(x.device, x.dtype).expand(outputs).contiguous()
    groups = ((packed, 0, x.numel() // inputs),)
    return out if _multiply(x.contiguous(), matrix, groups, out, 0 if bias is None else bias.data_ptr()) else None


def grouped_linear(x: Tensor, matrix: Matrix, groups: Sequence[Group], out: Tensor) -> Sequence[Group]:
    (outputs, inputs), count = matrix.shape, x.shape[0]
    fits = x.shape == (count, inputs) and out.shape == (count, outputs) and out.dtype == x.dtype
    fits = fits and out.is_cpu and out.is_contiguous() and all(0 <= start <= end <= count for _, start, end in groups)
    return () if fits and _multiply(x.contiguous(), matrix, groups, out, 0) else groups


def dequantize(segment: Segment, planes: Sequence[Tensor], out: Tensor, indexes: Tensor | None) -> bool:
    target = compiler.host()
    shape = _shape(segment.format, segment.columns, target)
    if not (target and shape and out.dtype in DTYPES and out.is_contiguous()):
        return False
    decoder = kernel(decode.write_dequantize, target, segment.format, shape)
    plan = _plan(segment, [plane.data_ptr() for plane in planes], dequantize=decoder)
    indexes = None if indexes is None else indexes.long().contiguous()
    listed, chunk = 0 if indexes is None else indexes.data_ptr(), -(-SMALLEST_TASK // segment.columns)
    arguments = plan.buffer_info()[0], listed, out.data_ptr(), 0, len(out), 0, chunk, 0, torch.get_num_threads()
    _job(jobs.write_rows, target, out.dtype)(_pack_job(*arguments))
    return True
