"""Weights of which a pass needs only some rows: fused experts, and embeddings.

Nothing here knows a model. The placeholder stays in its module, and the operators that pick rows from it (indexing,
`embedding`, `grouped_mm`) are answered from those rows alone. A table that a pass uses in any other way is loaded
whole, and is an ordinary weight from then on.
"""

import weakref
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, zip_longest
from typing import Any

import torch
from torch import nn

from headrace.planning.plan import WeightSize
from headrace.quantization.packed import Widen, held_form
from headrace.runtime.memory.weights import Weight
from headrace.runtime.model.inventory import Found
from headrace.tensors.cell import Cell
from headrace.tensors.layout import CPU, Layout, empty_bytes, runs_of
from headrace.tensors.lazy import SHORTCUTS, Lazy, real
from headrace.tensors.source import Source, Stored
from headrace.transfer.cargo import room_for

SMALLEST_EMBEDDING = 1 << 20
SMALLEST_EXPERT = 16 << 10
GUESSED_SHARE = 0.5
"""The likelier half of a guess is almost always right. The rest would add more reads than it hides."""
FIRST_GUESS = 1 / 8
"""How often an expert is picked, until that has been seen."""

aten = torch.ops.aten


class Table:
    def __init__(self, weight: Weight, source: Source, count: int, dtype: torch.dtype) -> None:
        self.weight, self.cell, self.source = weight, weight.value_cell, source
        self.count, self.row_bytes, self.dtype = count, source.nbytes // count, dtype
        self.rows: list[Weight] = []

    @property
    def is_current(self) -> bool:
        return self.weight.value_cell is self.cell and self.cell.source is self.source

    def install(self) -> None:
        self.cell.load_part = _Link(self)

    def piece(self, row: int, count: int = 1) -> Source:
        piece = self.source.slice(row * self.row_bytes, count * self.row_bytes)
        assert piece is not None
        return piece

    def gather(self, rows: list[int]) -> torch.Tensor:
        """The bytes of these rows, which are in ascending order, on the device."""
        cell, packing = self.weight.cell, self.weight.packing
        held = cell.host if cell.data is None else cell.data
        if held is not None and not packing:
            return held.view(self.count, -1)[rows].flatten().to(cell.device)
        out = empty_bytes(len(rows) * self.row_bytes, CPU if held is None else held.device)
        runs = runs_of(rows)
        parts = out.split([count * self.row_bytes for _, count in runs])
        if held is not None and packing:
            for (row, _), part in zip(runs, parts, strict=True):
                packing.widen(held, part, row * self.row_bytes)
        else:
            pieces = [self.piece(row, count) for row, count in runs]
            read = {leaf: empty_bytes(leaf.nbytes, CPU) for piece in pieces for leaf in piece.leaves()}
            self.weight.home().read_now(list(read.items()))
            for piece, part in zip(pieces, parts, strict=True):
                piece.evaluate(CPU, read.__getitem__, part)
        return out.to(cell.device)

    def part(self, layout: Layout) -> torch.Tensor | None:
        return None


class Experts(Table):
    """Each row is a weight of its own, which the cache may hold."""

    def __init__(self, weight: Weight, source: Source, count: int, dtype: torch.dtype) -> None:
        super().__init__(weight, source, count, dtype)
        self.later: list[Experts] = []
        """The module's tables that come after this one. They will be asked for the same experts."""
        self.router: torch.Tensor | None = None
        """A matrix beside the module with a row for each expert. It only serves to guess."""
        self.following: weakref.ref[Experts] | None = None
        """The first table of the next layer."""
        self.guess: list[int] = []
        self._widen: list[Widen | None] = []
        for row in range(count):
            held, widen = held_form(self.piece(row))
            if isinstance(held, Stored) and dtype.itemsize < 4:
                held = Stored.of(held.ranges, dtype)
            cell = Cell(held, held.nbytes, self.cell.device, self.cell.spill)
            expert = _Expert(f"{weight.name}.{row}", weight.component, cell, uses=FIRST_GUESS)
            expert.widens_to = self.row_bytes if widen else 0
            self.rows.append(expert)
            self._widen.append(widen)

    def each(self, rows: Sequence[int]) -> Iterator[tuple[int, torch.Tensor]]:
        """The bytes of each of these experts: first of those at hand, while the others are on their way."""
        store = self.weight.home()
        place, self.guess = {row: at for at, row in enumerate(self.guess)}, []
        rows = sorted(rows, key=lambda row: place.get(row, len(place)))  # As they are queued already.
        wanted = [table.rows[row] for table in (self, *self.later) for row in rows]
        for table in self.later:
            table.guess = list(rows)
        if following := self.following and self.following():
            wanted += [following.rows[row] for row in following.guess]
        store.expect(wanted)
        for row in sorted(rows, key=lambda row: self.rows[row].cell.data is None):
            data = store.load(self.rows[row])
            if widen := self._widen[row]:
                widen(data, data := store.work_space(self.row_bytes))
            yield row, data
            del data

    def guess_following(self, tokens: torch.Tensor, count: int) -> None:
        """Hidden states change little from layer to layer, so the next router can be asked a layer early."""
        following = self.following and self.following()
        router = following.router if following and self.later else None
        if isinstance(router, Lazy):
            router = router._layout.view(router._cell.data) if router._cell.resident else None  # type: ignore[arg-type]
        if following and router is not None and router.shape[1] == tokens.shape[1]:
            scores = (tokens.to(router.dtype) @ router.detach().t()).softmax(1).amax(0)
            following.guess = scores.topk(min(int(count * GUESSED_SHARE), following.count)).indices.tolist()

    def gather(self, rows: list[int]) -> torch.Tensor:
        out, place = empty_bytes(len(rows) * self.row_bytes, self.cell.device), {r: at for at, r in enumerate(rows)}
        for row, data in self.each(rows):
            out.view(len(rows), -1)[place[row]].copy_(data)
            del data
        return out

    def part(self, layout: Layout) -> torch.Tensor | None:
        start, end = layout.extent
        row = start // self.row_bytes
        if end > (row + 1) * self.row_bytes or start == end:
            return None
        ((_, data),) = self.each([row])
        return layout._replace(offset=(start - row * self.row_bytes) // layout.dtype.itemsize).view(data)


class _Expert(Weight):
    widens_to = 0

    def size(self) -> WeightSize:
        return replace(super().size(), widened=room_for([self.widens_to]) if self.widens_to else 0)


class _Link:
    """From a cell to its table, without keeping that alive."""

    def __init__(self, table: Table) -> None:
        self._table = weakref.ref(table)

    def table(self) -> Table | None:
        table = self._table()
        return table if table and table.is_current and table.cell.data is None and table.weight.home() else None

    def __call__(self, layout: Layout) -> torch.Tensor | None:
        return table.part(layout) if (table := self.table()) else None


def find_tables(
    found: Sequence[Found], weights: Sequence[Weight], known: Mapping[Cell, Table], used_whole: Container[Cell]
) -> tuple[dict[Weight, Table], bool]:
    """The tables among these weights, and whether there would be more once their weights are in a file."""
    owners = {each.slots[0]: each for each in found}
    tables: dict[Weight, Table] = {}
    by_module: defaultdict[int, list[Experts]] = defaultdict(list)
    more = False
    for weight in weights:
        each, cell = owners[weight.slots[0]], weight.value_cell
        kind, count = _kind(each) if len(each.slots) == len(weight.slots) else (None, 0)
        if kind is None or weight.keep or weight.stream or cell in used_whole:
            continue
        cell.verify()
        source = cell.source
        more |= source is None
        if source is None or source.nbytes != each.nbytes or not source.slice(0, source.nbytes // count):
            continue
        table = known.get(cell)
        tables[weight] = table = table if table and table.source is source else kind(weight, source, count, each.dtype)
        if isinstance(table, Experts):
            by_module[weight.slots[0].module_id].append(table)
    _link_layers(list(by_module.values()), found)
    return tables, more


def _link_layers(layers: Sequence[Sequence[Experts]], found: Sequence[Found]) -> None:
    matrices = {
        (name, each.value.shape[0]): each.tensor
        for each in found
        if each.value.dim() == 2 and "bias" not in each.name
        for name in (each.name.rsplit(".", 2)[0], each.name.rsplit(".", 3)[0])
    }
    for siblings, following in zip_longest(layers, layers[1:]):
        first = siblings[0]
        first.router = matrices.get((first.weight.name.rsplit(".", 2)[0], first.count))
        for at, table in enumerate(siblings):
            table.later = [each for each in siblings[at + 1 :] if each.count == table.count]
            table.following = weakref.ref(following[0]) if following else None


def _kind(each: Found) -> tuple[type[Table] | None, int]:
    """What kind of table a weight may be, and its number of rows."""
    value, owner = each.value, each.modules[0]
    if not value.is_contiguous() or value.dim() not in (2, 3):
        return None, 0
    if all(isinstance(module, nn.Embedding) and module.max_norm is None for module in each.modules):
        return Table if value.dim() == 2 and each.nbytes >= SMALLEST_EMBEDDING else None, len(value)
    stated = next((n for name, n in vars(owner).items() if name.endswith("num_experts") and isinstance(n, int)), 0)
    names = f"{each.name} {type(owner).__name__}".lower()
    if value.dim() == 2:  # Experts one below the other.
        count = stated if "expert" in names and 0 < stated < len(value) and len(value) % stated == 0 else 0
    else:
        count = (
            len(value) if (stated or "expert" in names or "moe" in names) and not hasattr(owner, "kernel_size") else 0
        )
    return Experts if count > 1 and each.nbytes >= count * SMALLEST_EXPERT else None, count


def _table_of(tensor: Any) -> Table | None:
    """The table that `tensor` is, with all its rows in their order."""
    link = tensor._cell.load_part if isinstance(tensor, Lazy) else None
    table = link.table() if isinstance(link, _Link) else None
    if table is None or tensor.dim() < 2 or tensor.dtype != table.dtype or tensor.storage_offset():
        return None
    return table if (len(tensor), tensor.stride(0) * tensor.itemsize) == (table.count, table.row_bytes) else None


def _pick(func: Any, weight: Any, index: Any, call: Any) -> Any:
    """Run `call(table, index)` on a table of just the rows that `index` names."""
    table = _table_of(weight)
    if table is None or index is None or index.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    if not index.numel():
        return call(_blank(weight), real(index))
    wanted = real(index).cpu()
    if func is aten.index.Tensor:
        wanted = torch.where(wanted < 0, wanted + table.count, wanted)
    rows, places = wanted.unique(return_inverse=True)
    picked = rows.tolist()
    if picked[0] < 0 or picked[-1] >= table.count:
        raise IndexError(f"index out of range: {table.weight.name} has {table.count} rows")
    layout = weight._layout._replace(shape=(len(picked), *weight.shape[1:]))
    return call(layout.view(table.gather(picked)), places.to(weight.device))


def _blank(weight: torch.Tensor) -> torch.Tensor:
    """Stands in where none of the weight's values can reach the result."""
    return torch.zeros((), dtype=weight.dtype, device=weight.device).expand(weight.shape)


def _product(func: Any, tokens: torch.Tensor, weight: Any, *args: Any) -> Any:
    """Some models call every expert, with no tokens for those that were not picked."""
    if tokens.numel() or not isinstance(weight, Lazy):
        return NotImplemented
    return func(real(tokens), _blank(weight), *(each if each is None else real(each) for each in args))


def _embedding(func: Any, weight: Any, index: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return _pick(func, weight, index, func)


def _index(func: Any, weight: Any, indexes: list[Any]) -> Any:
    if len(indexes) != 1:
        return NotImplemented
    return _pick(func, weight, indexes[0], lambda rows, places: func(rows, [places]))


def _index_select(func: Any, weight: Any, dim: int, index: torch.Tensor) -> Any:
    return NotImplemented if dim else _pick(func, weight, index, lambda rows, places: func(rows, 0, places))


def _grouped_mm(func: Any, tokens: Any, weight: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """One expert at a time. The groups are independent, so their order changes nothing."""
    table = _table_of(weight)
    if not isinstance(table, Experts) or tokens.dim() != 2 or offs is None or bias is not None:
        return NotImplemented
    if len(offs) != table.count or {tokens.dtype, out_dtype or tokens.dtype} != {weight.dtype}:
        return NotImplemented
    tokens, groups = real(tokens), list(pairwise([0, *real(offs).tolist()]))
    layout = Layout(weight.dtype, weight.shape[1:], weight.stride()[1:])
    out = tokens.new_zeros(len(tokens), weight.shape[2])
    picked = [row for row, (start, end) in enumerate(groups) if end > start]
    table.guess_following(tokens, len(picked))
    for row, data in table.each(picked):
        start, end = groups[row]
        if tokens.device == CPU:  # There torch's own operator is this same loop.
            torch.mm(tokens[start:end], layout.view(data), out=out[start:end])
        else:
            out[start:end] = func(tokens[start:end], layout.view(data)[None], offs.new_full((1,), end - start))
        del data  # Or its place in the ring would not be free for the next.
    return out


SHORTCUTS.update(
    {
        aten.embedding.default: _embedding,
        aten.index.Tensor: _index,
        aten.index_select.default: _index_select,
        aten._grouped_mm.default: _grouped_mm,
        **dict.fromkeys([aten.mm.default, aten.matmul.default, aten.linear.default], _product),
    }
)
