"""Products with packed weights, which are never dequantized whole. None of this is seen by autograd."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from headrace.quantization import kernels
from headrace.quantization.matrix import Matrix
from headrace.quantization.rotation import rotate

TILE_BYTES, OTHER_TILE_BYTES = {"cpu": 4 << 20, "cuda": 48 << 20}, 8 << 20


def default_dtype(device: torch.device, has_halves: bool = False) -> torch.dtype:
    """The quickest sound dtype for a GGUF model. `has_halves` says that much of it is stored as F16 or BF16.

    On x86 the kernels multiply 16-bit activations as integers, at twice the speed. But under a 16-bit dtype halves
    are not packed, and torch multiplies them slowly on most CPUs. fp16 is never sound: some models overflow in it.
    """
    if device.type == "cpu":
        quick = torch.backends.cpu.get_cpu_capability().startswith("AVX") and not has_halves
    elif device.type == "cuda":
        quick = torch.version.hip is not None or torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        quick = device.type == "mps"
    return torch.bfloat16 if quick else torch.float32


def linear(x: Tensor, matrix: Matrix, packed: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ W.T + bias`, in the dtype of `x`."""
    outputs, inputs = matrix.shape
    if x.shape[-1] != inputs:
        raise RuntimeError(f"Shapes {tuple(x.shape)} and {(inputs, outputs)} cannot be multiplied.")
    if matrix.has_transform:
        return _transformed(x.detach(), matrix, packed, None if bias is None else bias.detach())
    compiled = kernels.compiled_for(x.device)
    if compiled is not None and (out := compiled.linear(x, matrix, packed, bias)) is not None:
        return out
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        multiply = _by_tiles_transposed if matrix.transposed else _by_tiles
        return multiply(x.reshape(-1, inputs), matrix, packed, bias).view(*x.shape[:-1], outputs)


def grouped_linear(x: Tensor, matrix: Matrix, groups: Sequence[kernels.Group], out: Tensor) -> None:
    """For each (packed, start, end): `out[start:end] = x[start:end] @ W.T`. Both are 2-D and contiguous."""
    compiled = kernels.compiled_for(x.device)
    left = groups if compiled is None or matrix.has_transform else compiled.grouped_linear(x, matrix, groups, out)
    for packed, start, end in left:
        out[start:end] = linear(x[start:end], matrix, packed)


def _transformed(x: Tensor, matrix: Matrix, packed: Tensor, bias: Tensor | None) -> Tensor:
    """What is still to be done to the stored columns is done to the activations instead, which are far fewer."""
    if matrix.column_order is not None:
        stored, order, inverse = matrix.columns_on(x.device)
        if not matrix.transposed:
            return linear(x.index_select(-1, order), stored, packed, bias)
        return linear(x, stored, packed, None if bias is None else bias[order]).index_select(-1, inverse)
    if not matrix.transposed:
        return linear(rotate(x, matrix.rotation), matrix.as_stored, packed, bias)
    product = rotate(linear(x, matrix.as_stored, packed), matrix.rotation)
    return product if bias is None else product.add_(bias)


def rows(matrix: Matrix, packed: Tensor, indexes: Tensor) -> Tensor:
    """The exact rows of W at `indexes`, which are in range."""
    if matrix.column_order is not None:
        stored, _, moved = matrix.columns_on(packed.device)
        return rows(stored, packed, moved[indexes]) if matrix.transposed else rows(stored, packed, indexes)[:, moved]
    out = torch.empty(len(indexes), matrix.shape[1], dtype=matrix.dtype, device=packed.device)
    if not len(indexes):
        return out
    if matrix.transposed:
        for places, tile in _tiles(matrix, packed, matrix.dtype):
            out[:, places] = tile.index_select(1, indexes).T
        return out
    if (inverse := matrix.order_on(packed.device, inverse=True)) is not None:
        indexes = inverse[indexes]
    for start, segment in matrix.placed():
        within = indexes if len(matrix.segments) == 1 else (indexes - start).clamp_(0, segment.rows - 1)
        found = torch.empty_like(out) if start else out
        kernels.dequantize(segment, segment.planes(packed), found, within)
        if start:
            out = torch.where((indexes >= start)[:, None], found, out)
    return out


def _tile_size(device: torch.device, dtype: torch.dtype) -> int:
    """The most values of a weight that are dequantized at a time."""
    return TILE_BYTES.get(device.type, OTHER_TILE_BYTES) // dtype.itemsize


def _most_activations(x: Tensor) -> int:
    """The most activations that are copied at a time."""
    return 1 << 20 if x.is_cpu else 1 << 21


def _tiles(matrix: Matrix, packed: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice | Tensor, Tensor]]:
    """Some stored rows at a time, with their places in the weight. Each tile overwrites the one before."""
    most = max(_tile_size(packed.device, dtype) // matrix.columns, 1)
    unit = 64 if most >= 64 else 1
    count = math.ceil(matrix.rows / (most // unit * unit))
    step = min(math.ceil(matrix.rows / (count * unit)) * unit, matrix.rows)  # Even, so that no sliver is left.
    buffer, order = torch.empty(step, matrix.columns, dtype=dtype, device=packed.device), matrix.order_on(packed.device)
    for start, segment in matrix.placed():
        for low in range(0, segment.rows, step):
            part = segment.narrow(low, min(step, segment.rows - low))
            kernels.dequantize(part, part.planes(packed), tile := buffer[: part.rows])
            places = slice(start + low, start + low + part.rows)
            yield places if order is None else order[places], tile


def _by_tiles(x: Tensor, matrix: Matrix, packed: Tensor, bias: Tensor | None) -> Tensor:
    """On the CPU in fp32 at least, since most have no instructions for narrower floats."""
    out = x.new_empty(len(x), matrix.rows)
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
    for places, tile in _tiles(matrix, packed, dtype):
        step = max(_most_activations(x) // (len(tile) if dtype == x.dtype else sum(tile.shape)), 1)
        some_bias = None if bias is None else bias[places].to(dtype)
        if x.is_cuda and isinstance(places, slice):  # cuBLAS writes to a strided result, so nothing is copied.
            if some_bias is None:
                torch.mm(x, tile.T, out=out[:, places])
            else:
                torch.addmm(some_bias, x, tile.T, out=out[:, places])
            continue
        for low in range(0, len(x), step):
            product = torch.nn.functional.linear(x[low : low + step].to(dtype), tile, some_bias)
            out[low : low + step, places] = product.to(x.dtype)
    return out


def _by_tiles_transposed(x: Tensor, matrix: Matrix, packed: Tensor, bias: Tensor | None) -> Tensor:
    """Every tile adds to every output, so the sums are kept in fp32 at least, and rounded once."""
    out, wide = x.new_empty(len(x), matrix.columns), torch.promote_types(x.dtype, torch.float32)
    step = max(_most_activations(x) // max(matrix.shape), 1)
    for low in range(0, len(x), step):
        some = x[low : low + step]
        sums = some.new_zeros(len(some), matrix.columns, dtype=wide)
        for places, tile in _tiles(matrix, packed, wide):
            sums.addmm_(some[:, places].to(wide), tile)
        out[low : low + step] = sums if bias is None else sums.add_(bias)
    return out
