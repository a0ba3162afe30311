"""The operators that need only some rows of a table. Each answers NotImplemented if its weight is none."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

from headrace import torch_private
from headrace.runtime.experts.deltas import Delta
from headrace.runtime.experts.stack import ExpertStack, Groups
from headrace.runtime.experts.tables import Link, table_of
from headrace.tensors.layout import Layout
from headrace.tensors.lazy import Lazy, from_source, real
from headrace.tensors.source import Source

aten = torch.ops.aten


def blank(weight: torch.Tensor) -> torch.Tensor:
    """Stands in where none of the weight's values can reach the result."""
    return torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape)


def _pick(weight: Any, index: Any, call: Callable[..., Any], wraps: bool = False) -> Any:
    """Run `call(table, index)` on a table of just the rows that `index` names. With `wraps`, -1 is the last."""
    found = table_of(weight)
    if found is None or index is None or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if not index.numel():
        return call(blank(weight), real(index))
    (table, adapt), wanted = found, real(index).cpu()
    rows, places = (torch.where(wanted < 0, wanted + table.count, wanted) if wraps else wanted).unique(
        return_inverse=True
    )
    picked = rows.tolist()
    if picked[0] < 0 or picked[-1] >= table.count:
        raise IndexError(f"index out of range: {table.name} has {table.count} rows")
    layout = weight._layout._replace(shape=(len(picked), *weight._layout.shape[1:]))
    return call(layout.view(table.gather(picked, adapt)), places.to(table.storage.device))


def embedding(func: Any, weight: Any, index: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return _pick(weight, index, func)


def index(func: Any, weight: Any, indexes: list[Any]) -> Any:
    if len(indexes) != 1:
        return NotImplemented
    return _pick(weight, indexes[0], lambda rows, places: func(rows, [places]), wraps=True)


def index_select(func: Any, weight: Any, dim: int, index: torch.Tensor) -> Any:
    return NotImplemented if dim else _pick(weight, index, lambda rows, places: func(rows, 0, places))


def multiply_groups(tokens: torch.Tensor, weight: Any, groups: Groups, product: Any, transposed: bool = False) -> Any:
    """For a stack that is [experts, in, out], or with `transposed` [experts, out, in]."""
    stack, adapt = table_of(weight) or (None, None)
    if not isinstance(stack, ExpertStack):
        return NotImplemented
    dtype, shape, stride, _ = weight._layout
    layout = Layout(dtype, shape[1:], stride[1:])
    if len(shape) != 3 or tokens.dtype != dtype or tokens.shape[1] != shape[1 + transposed]:
        return NotImplemented
    return stack.multiply(real(tokens).contiguous(), layout.t() if transposed else layout, groups, product, adapt)


def plain_product(tokens: torch.Tensor, expert: torch.Tensor, out: torch.Tensor) -> None:
    torch.mm(tokens, expert, out=out)


def grouped_mm(func: Any, tokens: Any, weight: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """The groups are independent, so their order changes nothing."""
    if tokens.dim() != 2 or offs is None or bias is not None or out_dtype not in (None, tokens.dtype):
        return NotImplemented
    if not table_of(weight) or len(offs) != weight._layout.shape[0]:
        return NotImplemented

    def one_group(some: torch.Tensor, expert: torch.Tensor, out: torch.Tensor) -> None:
        out.copy_(func(some, expert[None], offs.new_full((1,), len(some))))

    groups = {row: group for row, group in enumerate(pairwise([0, *real(offs).tolist()])) if group[1] > group[0]}
    # On the CPU, torch's own operator is a loop of plain products.
    return multiply_groups(tokens, weight, groups, plain_product if tokens.is_cpu else one_group)


def bmm(func: Any, tokens: Any, weight: Any) -> Any:
    """Some models multiply every expert, with zeros for the tokens that did not pick it."""
    if not table_of(weight) or len(tokens) != weight._layout.shape[0] or not tokens.numel():
        return NotImplemented
    tokens, count = real(tokens), tokens.shape[1]
    is_used = tokens.ne(0).any(2).cpu()
    if is_used.all() and not torch_private.in_backward():
        return NotImplemented  # No router is at work, so the stack is better streamed whole.
    groups = {row: (row * count, (row + 1) * count) for row in is_used.any(1).nonzero().flatten().tolist()}

    def one_expert(some: torch.Tensor, expert: torch.Tensor, out: torch.Tensor) -> None:
        torch.bmm(some[None], expert[None], out=out[None])

    out = multiply_groups(tokens.flatten(0, 1), weight, groups, one_expert)
    return out if out is NotImplemented else out.view(len(tokens), count, -1)


class _Adapted(Source):
    """A stack with a delta added to each expert."""

    def __init__(self, base: Source, count: int, adapt: Callable[[int, torch.Tensor], torch.Tensor]) -> None:
        self.inputs, self.nbytes, self._count, self._adapt = (base,), base.nbytes, count, adapt

    packed = False

    def make(self, out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        for row, (place, data) in enumerate(zip(out.chunk(self._count), inputs[0].chunk(self._count), strict=True)):
            place.copy_(self._adapt(row, data))


def add_delta(func: Any, weight: Any, *deltas: Any, **kwargs: Any) -> Any:
    """A LoRA on a stack adds its delta to all experts in every call. That is put off until each is picked."""
    stack, earlier = table_of(weight) or (None, None)
    if not isinstance(stack, ExpertStack) or not stack.store.is_running or weight._layout.nbytes != stack.source.nbytes:
        return NotImplemented
    shape, dtype = weight._layout.shape, weight._layout.dtype
    if not all(isinstance(delta, torch.Tensor) and (delta.dim(), delta.dtype) == (3, dtype) for delta in deltas):
        return NotImplemented
    if any(len(delta) != stack.count for delta in deltas) or (deltas[0].shape[1], deltas[-1].shape[2]) != shape[1:]:
        return NotImplemented
    kept = [Delta(delta) for delta in deltas]
    one, is_transposed = weight._layout.narrow(0, 0, 1), not weight.is_contiguous()

    def adapt(row: int, data: torch.Tensor) -> torch.Tensor:
        expert = one.view(earlier(row, data) if earlier else data)
        adapted = func(expert, *(delta.of_expert(row) for delta in kept), **kwargs)
        return (adapted.mT if is_transposed else adapted).contiguous().view(torch.uint8).flatten()

    source = _Adapted(stack.source, stack.count, adapt)
    result: Lazy = from_source(source, weight._layout, stack.storage.device, stack.storage.spill)
    result._storage.table = Link(stack, adapt)
    return result
