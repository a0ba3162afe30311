"""Finds a model's tensors, sorts them into weights and small fixed tensors, and puts placeholders in."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from headrace import torch_private
from headrace.errors import CheckpointError, OptionError
from headrace.quantization import storage_dtype
from headrace.quantization.packed import packed_form
from headrace.runtime.model import bitsandbytes
from headrace.runtime.model.binding import placeholder_of
from headrace.runtime.model.distributed import left_to_fsdp
from headrace.runtime.model.selection import Roots, Selection
from headrace.runtime.model.weights import Slot, Weight
from headrace.tensors.assemble import copy_as
from headrace.tensors.gathered import gathered
from headrace.tensors.layout import Layout, window
from headrace.tensors.lazy import OWN_ATTRIBUTES, Lazy, from_source, is_packed, real, recipe_of
from headrace.tensors.shards import is_sharded, local_of
from headrace.tensors.source import Missing
from headrace.tensors.spill import Spill
from headrace.tensors.storage import LazyStorage
from headrace.tensors.subclass import inner_names, rebuilt, table_of

SMALLEST_WEIGHT = 64 << 10
"""Smaller tensors simply stay on the device."""


@dataclass(eq=False)
class Found:
    """One tensor object of the model."""

    name: str
    component: str
    tensor: torch.Tensor
    value: torch.Tensor
    """What it is to hold."""
    dtype: torch.dtype
    streamable: bool
    modules: list[nn.Module] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    stands_in: bool = False
    """Whether it is an ordinary tensor in a parameter's place."""
    inner: list["Found"] = field(default_factory=list)
    """Of a wrapper subclass: the tensors that it wraps. They are the weights, and their slots are its attributes."""
    is_shard: bool = False
    """Whether it is this rank's part of a DTensor."""

    @property
    def nbytes(self) -> int:
        return 0 if self.inner else self.value.numel() * self.dtype.itemsize

    @property
    def is_activation(self) -> bool:
        """Whether it is only passing through a module, as with `functional_call` or a recurrent state."""
        return not isinstance(self.tensor, nn.Parameter) and (self.tensor.requires_grad or self.stands_in)

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.value, Lazy)


def find_tensors(roots: Roots, values: Mapping[int, torch.Tensor], dtypes: Mapping[nn.Module, Any]) -> list[Found]:
    """`values` gives new values by the identity of the tensor that they replace."""
    found: dict[int, Found] = {}
    seen = left_to_fsdp(roots.values())
    for component, root in roots.items():
        # A packed checkpoint has no dtype to compute in, so the module's own is used.
        given = (local_of(values.get(id(placeholder_of(own)))) for own in root.parameters())
        packed = bool(values) and any(map(is_packed, given))
        for prefix, module in root.named_modules(seen, component):
            parameters, buffers, _ = torch_private.tables(module)
            for table, name, entry in [(own, *item) for own in (parameters, buffers) for item in own.items()]:
                if entry is None:
                    continue
                tensor = placeholder_of(entry)
                if id(tensor) not in found:
                    value = values.get(id(tensor), tensor)
                    own = tensor.dtype if packed and tensor.is_floating_point() else None
                    castable = value.is_floating_point() and not bitsandbytes.is_quantized(value)
                    dtype = (dtypes.get(module) or own if castable else None) or value.dtype
                    # Constructed buffers stay, and so do 1-D ones: batch norm updates them where no one can see.
                    streamable = table is parameters or (torch_private.is_persistent(module, name) and value.dim() > 1)
                    streamable &= _can_stream(value)
                    found[id(tensor)] = Found(
                        f"{prefix}.{name}".lstrip("."), component, tensor, value, dtype, streamable
                    )
                    found[id(tensor)].stands_in = table is parameters and type(tensor) is torch.Tensor
                # An RNN keeps references to its weights, so it must never see the passing views.
                slot = Slot(table, name, tensor, id(module), bindable=not isinstance(module, nn.RNNBase))
                found[id(tensor)].slots.append(slot)
                found[id(tensor)].modules.append(module)
    return [part for own in found.values() for part in _with_inner(own)]


def refuse_unusable(found: list[Found], device: torch.device) -> None:
    for entry in found:
        if nn.parameter.is_lazy(entry.value):
            raise CheckpointError(f"{entry.name!r} has no shape yet. Run the model once before offloading it.")
    if empty := [entry.name for entry in found if entry.value.is_meta and not entry.is_shard]:
        raise CheckpointError(
            f"{empty[0]!r}{f' and {len(empty) - 1} more have' if empty[1:] else ' has'} no values, and no checkpoint "
            "gives any. Pass checkpoint=, and build the model under headrace.empty_weights(), which keeps buffers real."
        )
    for entry in found:
        if is_sharded(entry.value) and (kind := entry.value.device_mesh.device_type) != device.type:  # type: ignore[attr-defined]
            raise OptionError(f"{entry.name!r} is sharded over a mesh of {kind}, not {device}. Pass device={kind!r}.")
    for dtype, name in {entry.dtype: entry.name for entry in reversed(found)}.items():
        try:
            torch.empty(0, dtype=dtype, device=device)
        except (TypeError, RuntimeError):
            raise OptionError(f"{name!r} is {dtype}, which {device} does not have. Pass dtype=torch.float32.") from None


def _is_convolution(tensor: Found) -> bool:
    return any(hasattr(module, "kernel_size") for module in tensor.modules)


def _can_stream(value: torch.Tensor) -> bool:
    known = type(value) in (torch.Tensor, nn.Parameter) or isinstance(value, Lazy) or bitsandbytes.is_quantized(value)
    return known and value.layout == torch.strided


def _with_inner(outer: Found) -> Iterator[Found]:
    yield outer
    if inner_names(outer.value) and outer.dtype != outer.value.dtype:
        outer.value = outer.value.detach().to(outer.dtype)
    for name in inner_names(outer.value):
        tensor = placeholder_of(getattr(outer.value, name))
        table, is_shard = table_of(outer.value, name), is_sharded(outer.value)
        streamable = _can_stream(tensor) and table.get(name) is not None
        slots = [Slot(table, name, tensor, slot.module_id, slot.bindable) for slot in outer.slots]
        path = outer.name if is_shard else f"{outer.name}.{name}"
        part = Found(
            path, outer.component, tensor, tensor, tensor.dtype, streamable, outer.modules, slots, is_shard=is_shard
        )
        outer.inner.append(part)
        yield from _with_inner(part)


class Inventory:
    """Making one leaves the model's tensors and values alone. `commit` changes the model.

    With `arriving`, every tensor is taken to `device`. Otherwise what the user has put elsewhere stays there.
    `is_foreign` tells the storages that another engine keeps, and `leave_plain` leaves ordinary tensors as they are.
    """

    def __init__(
        self,
        found: list[Found],
        selection: Selection,
        device: torch.device,
        spill: Spill,
        *,
        arriving: bool,
        leave_plain: bool,
        fused: bool,
        is_foreign: Callable[[LazyStorage], bool],
    ) -> None:
        self._device, self._spill = device, spill
        self.fixed: defaultdict[str, int] = defaultdict(int)
        self.unfilled: list[LazyStorage] = []
        self._changes: list[tuple[Found, Callable[[], torch.Tensor]]] = []
        self._casts: dict[LazyStorage, Callable[[], torch.Tensor]] = {}
        self._storages: dict[Found, LazyStorage] = {}
        ordinary = []
        for entry in found:
            if entry.is_shard and isinstance(entry.value, Lazy) and not entry.value._storage.owner():
                entry.value = self._cut_out(entry.value)
        quantized = self._quantize(found, selection) if arriving else set()
        for entry in (entry for entry in found if entry not in quantized):
            if not (arriving or entry.value.device == device):
                continue
            large = entry.streamable and entry.nbytes >= SMALLEST_WEIGHT
            if entry.inner:  # Changes are made last to first, so it is rebuilt after its tensors have changed.
                if entry.value is not entry.tensor or entry.value.device != device:
                    self._changes.append((entry, lambda wrapper=entry: _rewrapped(wrapper.value)))  # type: ignore[misc]
            elif isinstance(entry.value, Lazy):
                self._sort_lazy(entry, entry.value, large, is_foreign)
            elif large and not leave_plain:
                ordinary.append(entry)
            else:
                self._fix(entry, entry.value)
        self._share(ordinary)

        weights: dict[LazyStorage, Weight] = {}
        for entry in (entry for entry in found if entry in self._storages):
            storage = self._storages[entry]
            if storage not in weights:
                storage.pack(packed_form)
                weights[storage] = Weight(entry.name, entry.component, storage, rank=len(weights))
            weight = weights[storage]
            weight.dequantizes |= storage.packed is not None and (not fused or _is_convolution(entry))
            weight.slots += entry.slots
            weight.keep |= any(module in selection.keep for module in entry.modules)
            weight.stream = not weight.keep and (weight.stream or any(m in selection.stream for m in entry.modules))
        self.weights = list(weights.values())

    def _quantize(self, found: list[Found], selection: Selection) -> set[Found]:
        """Applies `storage_dtype` to the matrices that have their bytes to themselves."""
        if not selection.storage:
            return set()
        for entry in _unshared([entry for entry in found if entry.streamable]):
            dtype, *others = {selection.storage.get(module) for module in entry.modules}
            large = entry.nbytes >= SMALLEST_WEIGHT and (entry.is_shard or isinstance(entry.tensor, nn.Parameter))
            if (
                dtype
                and not others
                and large
                and storage_dtype.can_quantize(entry.name, entry.value, entry.dtype, dtype)
            ):
                source, layout = storage_dtype.quantize(entry.value, entry.dtype, dtype, self._spill)
                lazy = from_source(source, layout, self._device, self._spill)
                self._storages[entry] = lazy._storage
                self._changes.append((entry, lambda lazy=lazy: lazy))  # type: ignore[misc]
        return set(self._storages)

    def _sort_lazy(self, entry: Found, value: Lazy, large: bool, is_foreign: Callable[[LazyStorage], bool]) -> None:
        if is_foreign(value._storage):
            return
        unfilled = isinstance(value._storage.source, Missing)
        moved: Any = value.detach().to(self._device, entry.dtype)
        if not (large or unfilled):
            self._fix(entry, real(moved).clone() if isinstance(moved, Lazy) and moved._storage.owner() else real(moved))
            return
        if not isinstance(moved, Lazy):
            moved = Lazy(
                LazyStorage.sharing(moved, *Layout.of(moved).extent, self._device, self._spill), Layout.of(moved)
            )
        if unfilled:
            moved = Lazy(
                LazyStorage(Missing(entry.name, entry.nbytes), entry.nbytes, self._device, self._spill), moved._layout
            )
            self.unfilled.append(moved._storage)
        else:
            self._storages[entry] = moved._storage
        if entry.tensor is not value or moved._storage is not value._storage:
            self._changes.append((entry, lambda: moved))

    def _cut_out(self, shard: torch.Tensor) -> torch.Tensor:
        """A shard in a storage of its own, for which no other rank's bytes are held, or read on every pass."""
        if (recipe := recipe_of(shard)) is None:
            return shard
        layout = Layout.of(torch.empty_like(shard, device="meta"))
        source = gathered(copy_as(recipe, layout), self._spill)
        return shard if source is recipe.source else from_source(source, layout, shard.device, self._spill)

    def _fix(self, entry: Found, value: torch.Tensor) -> None:
        self.fixed[entry.component] += entry.nbytes
        if value is not entry.tensor or (value.device, value.dtype) != (self._device, entry.dtype):
            device = self._device  # With `self` in the closure, an inventory that is dropped would keep the model.
            self._changes.append((entry, lambda: value.detach().to(device, entry.dtype)))

    def _share(self, ordinary: list[Found]) -> None:
        for entry in ordinary:
            if entry.dtype != entry.value.dtype:
                self._cast_later(entry)
        for start, end, group in _overlapping([entry for entry in ordinary if entry.dtype == entry.value.dtype]):
            is_own = group[0].value is group[0].tensor  # Otherwise it is from a state dict, and to be copied.
            storage = LazyStorage.sharing(group[0].value, start, end, self._device, self._spill, aliased=is_own)
            for entry in group:
                layout = Layout.of(entry.value)
                lazy = Lazy(storage, layout._replace(offset=layout.offset - start // entry.dtype.itemsize))
                self._storages[entry] = storage
                self._changes.append((entry, lambda lazy=lazy: lazy))  # type: ignore[misc]

    def _cast_later(self, entry: Found) -> None:
        """One at a time, during the commit, so that the model is never held in both dtypes."""
        storage = self._storages[entry] = LazyStorage(None, entry.nbytes, self._device, self._spill)

        layout = Layout.of(torch.empty_like(entry.value, dtype=entry.dtype, device="meta"))

        def cast_bytes() -> torch.Tensor:
            return window(entry.value.detach().to(entry.dtype), 0, entry.nbytes)

        def cast() -> Lazy:
            if storage.source is None:
                storage.take(cast_bytes())
            return Lazy(storage, layout)

        self._casts[storage] = cast_bytes
        self._changes.append((entry, cast))

    def spill(self, weight: Weight) -> None:
        """Write a weight to a file before the commit, so that a full disk leaves the model as it was."""
        if weight.storage.owner():
            weight.storage.snapshot(may_spill=True)
        else:
            cast_bytes = self._casts.pop(weight.storage, None)
            weight.storage.save(cast_bytes() if cast_bytes else None)

    def commit(self) -> None:
        self._casts.clear()
        while self._changes:
            entry, make = self._changes.pop()
            aliases = (
                bitsandbytes.aliases(entry.tensor, entry.modules) if bitsandbytes.is_quantized(entry.tensor) else None
            )
            put(entry.tensor, entry.slots, make())
            entry.value = entry.tensor = entry.slots[0].placeholder
            if aliases is not None:
                bitsandbytes.follow(entry.tensor, entry.modules, aliases)
            for slot in (slot for part in entry.inner for slot in part.slots):
                slot.entries = table_of(entry.tensor, slot.name)
        for slot in (slot for weight in self.weights for slot in weight.slots):
            slot.entries[slot.name] = slot.placeholder  # An interrupted call may have left its view there.


def put(tensor: torch.Tensor, slots: list[Slot], value: torch.Tensor) -> None:
    """Make a model's tensor hold `value`. A parameter stays the same object, so ties and optimizers carry on."""
    if isinstance(tensor, nn.Parameter):
        cls = vars(tensor).get("_plain_class", type(tensor))
        torch_private.become(tensor, nn.Parameter(value, requires_grad=False), dropped=OWN_ATTRIBUTES)
        if issubclass(cls, nn.Parameter) and cls is not nn.Parameter and not inner_names(value):
            if isinstance(value, Lazy):
                vars(tensor)["_plain_class"] = cls
            else:
                tensor.__class__ = cls
        value = tensor
    for slot in slots:
        slot.placeholder = slot.entries[slot.name] = value


def _rewrapped(wrapper: torch.Tensor) -> torch.Tensor:
    return rebuilt(wrapper, lambda name: getattr(wrapper, name))


def _unshared(found: list[Found]) -> Iterator[Found]:
    """Those that have values, and their bytes to themselves."""
    yield from (
        group[0] for _, _, group in _overlapping([entry for entry in found if not entry.is_lazy]) if not group[1:]
    )
    storages = {entry: entry.value._storage for entry in found if isinstance(entry.value, Lazy)}
    users = Counter(storages.values())
    yield from (
        entry for entry, storage in storages.items() if users[storage] == 1 and not isinstance(storage.source, Missing)
    )


def _overlapping(found: list[Found]) -> Iterator[tuple[int, int, list[Found]]]:
    """Tensors that share bytes, with the part of their storage that they cover."""
    by_storage = defaultdict(list)
    for entry in found:
        by_storage[entry.value.device, entry.value.untyped_storage().data_ptr()].append(entry)
    for members in by_storage.values():
        groups: list[tuple[int, int, list[Found]]] = []
        for entry in sorted(members, key=lambda entry: Layout.of(entry.value).extent):
            start, end = Layout.of(entry.value).extent
            if groups and start < groups[-1][1]:
                first, last, group = groups.pop()
                groups.append((first, max(last, end), [*group, entry]))
            else:
                groups.append((start, end, [entry]))
        yield from groups
