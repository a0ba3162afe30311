"""Tells which of a model's weights are tables, and which stacks of experts belong to one layer."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from itertools import zip_longest

from torch import nn

from headrace.runtime.experts.stack import ExpertStack
from headrace.runtime.experts.tables import Table
from headrace.runtime.model.inventory import Found
from headrace.runtime.model.weights import Weight
from headrace.tensors.storage import LazyStorage

SMALLEST_EMBEDDING = 1 << 20
SMALLEST_EXPERT = 16 << 10


def find_tables(
    found: Sequence[Found],
    weights: Sequence[Weight],
    known: Mapping[LazyStorage, Table],
    used_whole: Container[LazyStorage],
    spill: Callable[[Weight], object] | None = None,
) -> tuple[dict[Weight, Table], bool]:
    """The tables among these weights, and whether there would be more once their weights are in a file.

    `spill` puts them there now.
    """
    tensors = {tensor.slots[0]: tensor for tensor in found}
    tables: dict[Weight, Table] = {}
    by_module: defaultdict[int, list[ExpertStack]] = defaultdict(list)
    more = False
    for weight in weights:
        tensor, storage = tensors[weight.slots[0]], weight.storage
        kind, count = _kind(tensor) if len(tensor.slots) == len(weight.slots) else (None, 0)
        if kind is None or weight.keep or weight.stream or storage in used_whole:
            continue
        if storage.snapshot() is None and spill:
            spill(weight)
        source = storage.source
        more |= source is None
        if source is None or source.nbytes != tensor.nbytes or not source.slice(0, source.nbytes // count):
            continue
        table = known.get(storage)
        tables[weight] = table = (
            table if table and table.source is source else kind(weight, source, count, tensor.dtype)
        )
        if isinstance(table, ExpertStack):
            by_module[weight.slots[0].module_id].append(table)
    _link_layers(list(by_module.values()), found)
    return tables, more


def _link_layers(layers: Sequence[Sequence[ExpertStack]], found: Sequence[Found]) -> None:
    matrices = {
        (name, tensor.value.shape[0]): tensor.tensor
        for tensor in found
        if tensor.value.dim() == 2 and "bias" not in tensor.name
        for name in (tensor.name.rsplit(".", 2)[0], tensor.name.rsplit(".", 3)[0])
    }
    for siblings, following in zip_longest(layers, layers[1:]):
        first = siblings[0]
        first.router = matrices.get((first.name.rsplit(".", 2)[0], first.count))
        for at, stack in enumerate(siblings):
            stack.later = [other for other in siblings[at + 1 :] if other.count == stack.count]
            stack.following = weakref.ref(following[0]) if following else None


def _kind(tensor: Found) -> tuple[type[Table] | None, int]:
    """What kind of table a weight may be, and its number of rows."""
    value, module = tensor.value, tensor.modules[0]
    if value.dim() not in (2, 3) or not (value.is_contiguous() or (value.dim() == 3 and value.mT.is_contiguous())):
        return None, 0
    if all(isinstance(user, nn.Embedding) and user.max_norm is None for user in tensor.modules):
        return Table if value.dim() == 2 and tensor.nbytes >= SMALLEST_EMBEDDING else None, len(value)
    stated = next((n for name, n in vars(module).items() if name.endswith("num_experts") and isinstance(n, int)), 0)
    names = f"{tensor.name} {type(module).__name__}".lower()
    if value.dim() == 2:  # Experts one below the other.
        count = stated if "expert" in names and 0 < stated < len(value) and len(value) % stated == 0 else 0
    else:
        is_named = stated or "expert" in names or "moe" in names
        count = len(value) if is_named and not hasattr(module, "kernel_size") else 0
    return ExpertStack if count > 1 and tensor.nbytes >= count * SMALLEST_EXPERT else None, count
