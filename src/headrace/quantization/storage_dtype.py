"""`storage_dtype`: which weights it applies to, and their packed form."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from headrace.quantization import quantizer
from headrace.tensors.layout import Layout
from headrace.tensors.lazy import is_packed, recipe_of
from headrace.tensors.source import PART, Source
from headrace.tensors.spill import Spill

SHORTEST_ROW = 128
"""Shorter rows are joined, so that their scales take little room."""


def spared_modules(root: nn.Module, fused: bool = True) -> Iterator[nn.Module]:
    """Norms, and what the model keeps in fp32."""
    if not fused:
        yield from _heads(root)
    for module in root.modules():
        if "norm" in type(module).__name__.lower():
            yield module  # Not its children: an adaptive norm holds some of a model's largest matrices.
        names = [*(getattr(module, "_keep_in_fp32_modules", None) or ())]
        names += getattr(module, "_keep_in_fp32_modules_strict", None) or ()
        if names:
            yield from (inner for path, inner in module.named_modules() if any(f".{n}." in f".{path}." for n in names))


def _heads(root: nn.Module) -> Iterator[nn.Module]:
    """A large head, and an embedding that is tied to one: room to dequantize it costs more than packing saves."""
    linears = sorted((module for module in root.modules() if isinstance(module, nn.Linear)), key=_area, reverse=True)
    if len(linears) > 2 and _area(linears[0]) > 2 * _area(linears[1]):
        yield linears[0]
    users = Counter(id(weight) for module in root.modules() for weight in module.parameters(recurse=False))
    for module in root.modules():
        if isinstance(module, nn.Embedding) and users[id(module.weight)] > 1:
            yield module


def _area(linear: nn.Linear) -> int:
    return linear.in_features * linear.out_features


def can_quantize(name: str, value: torch.Tensor, dtype: torch.dtype, storage: torch.dtype) -> bool:
    """Whether this is a matrix that has its bytes to itself, would shrink, and is not known to be out of range."""
    start, end = Layout.of(value).extent
    shrinks = dtype.is_floating_point and dtype.itemsize > storage.itemsize and not is_packed(value)
    is_matrix = sum(size > 1 for size in value.shape) > 1 and "bias" not in name.rpartition(".")[2]
    if storage in quantizer.INTEGERS and value.numel() % quantizer.BLOCK:
        return False
    if not (shrinks and is_matrix and end - start == value.nbytes):
        return False
    return recipe_of(value) is not None or value.is_meta or quantizer.in_range(value.detach(), storage)


def quantize(value: torch.Tensor, dtype: torch.dtype, storage: torch.dtype, spill: Spill) -> tuple[Source, Layout]:
    """A packed source for `value` in `dtype`. What is in no file is quantized now, into a spill file."""
    layout = Layout.of(value)._replace(dtype=dtype, offset=0)
    columns = 1
    for _, size in sorted(zip(layout.stride, layout.shape, strict=True))[:-1]:
        columns *= size if columns < SHORTEST_ROW else 1
    if storage in quantizer.INTEGERS and columns % quantizer.BLOCK:
        columns = quantizer.BLOCK
    recipe = recipe_of(value.detach().to(dtype=dtype)) if recipe_of(value) else None
    if recipe is not None and recipe.source.nbytes == layout.nbytes:
        packed = quantizer.quantized(recipe.source, dtype, columns, storage)
    else:
        rows = value.detach().as_strided((value.numel() // columns, columns), (columns, 1))
        packed = spill.write(
            _quantize_now(part.to(dtype), storage) for part in rows.split(max(PART // 4 // columns, 1))
        )
    return quantizer.dequantized(packed, dtype, columns, storage), layout


def _quantize_now(rows: torch.Tensor, storage: torch.dtype) -> torch.Tensor:
    out = torch.empty(len(rows), quantizer.row_bytes(rows.shape[1], storage), dtype=torch.uint8, device=rows.device)
    quantizer.quantize_rows(out, rows, storage)
    return out.view(-1)
