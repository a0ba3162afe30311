"""`storage_dtype`: which weights it applies to, and their packed form."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from headrace.quantization import fp8
from headrace.tensors.layout import Layout
from headrace.tensors.lazy import is_packed, recipe_of
from headrace.tensors.source import PART, Source
from headrace.tensors.spill import Spill

SHORTEST_ROW = 128
"""Shorter rows are joined, so that their scales take little room."""


def spared_modules(root: nn.Module) -> Iterator[nn.Module]:
    """Norms, what the model keeps in fp32, and a large head: the room to widen that costs more than packing saves."""
    linears = sorted((each for each in root.modules() if isinstance(each, nn.Linear)), key=lambda each: -_area(each))
    if len(linears) > 2 and _area(linears[0]) > 2 * _area(linears[1]):
        yield linears[0]
    users = Counter(id(each) for module in root.modules() for each in module.parameters(recurse=False))
    for module in root.modules():
        if isinstance(module, nn.Embedding) and any(users[id(each)] > 1 for each in module.parameters(recurse=False)):
            yield module
        if "norm" in type(module).__name__.lower():
            yield module  # Not its children: an adaptive norm holds some of a model's largest matrices.
        names = [*(getattr(module, "_keep_in_fp32_modules", None) or ())]
        names += getattr(module, "_keep_in_fp32_modules_strict", None) or ()
        if names:
            yield from (each for path, each in module.named_modules() if any(f".{n}." in f".{path}." for n in names))


def _area(linear: nn.Linear) -> int:
    return linear.in_features * linear.out_features


def can_narrow(name: str, value: torch.Tensor, dtype: torch.dtype, storage: torch.dtype) -> bool:
    """Whether this is a matrix that has its bytes to itself, would shrink, and is not known to be out of range."""
    start, end = Layout.of(value).extent
    wide = dtype.is_floating_point and dtype.itemsize > storage.itemsize and not is_packed(value)
    is_matrix = sum(size > 1 for size in value.shape) > 1 and "bias" not in name.rpartition(".")[2]
    if not (wide and is_matrix and end - start == value.nbytes):
        return False
    return recipe_of(value) is not None or value.is_meta or fp8.in_range(value.detach(), storage)


def narrow(value: torch.Tensor, dtype: torch.dtype, storage: torch.dtype, spill: Spill) -> tuple[Source, Layout]:
    """A packed source for `value` in `dtype`. What is in no file is narrowed now, into a spill file."""
    layout = Layout.of(value)._replace(dtype=dtype, offset=0)
    columns = 1
    for _, size in sorted(zip(layout.stride, layout.shape, strict=True))[:-1]:
        columns *= size if columns < SHORTEST_ROW else 1
    recipe = recipe_of(value.detach().to(dtype=dtype)) if recipe_of(value) else None
    if recipe is not None and recipe.source.nbytes == layout.nbytes:
        held = fp8.narrowed(recipe.source, dtype, columns, storage)
    else:
        rows = value.detach().as_strided((value.numel() // columns, columns), (columns, 1))
        held = spill.write(_narrow_now(part.to(dtype), storage) for part in rows.split(max(PART // 4 // columns, 1)))
    return fp8.widened(held, dtype, columns, storage), layout


def _narrow_now(rows: torch.Tensor, storage: torch.dtype) -> torch.Tensor:
    if not fp8.is_fp8(storage):
        return rows.to(storage).clone().view(-1).view(torch.uint8)
    out = torch.empty(len(rows), rows.shape[1] + fp8.SCALE_BYTES, dtype=torch.uint8, device=rows.device)
    fp8.narrow_rows(out, rows, storage)
    return out.view(-1)
