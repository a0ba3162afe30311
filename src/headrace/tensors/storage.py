"""The one owner of a lazy tensor's bytes: where they are now, in what format, and whether they were written to.

A `LazyStorage` is to lazy tensors what a storage is to ordinary ones. Its bytes are in at least one of three places:

    source   files. A write drops it, so bytes without one are dirty.
    host     RAM or a second GPU. A write drops it too.
    data     the device, in one of the ways that `State` lists.

Whoever needs the bytes takes a lease, which is a tensor. They stay on the device for as long as it, or a view of it,
is alive. Only this class changes these three. A storage under a budget has an `Owner`, which decides when.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import torch

from headrace import torch_private
from headrace.tensors import lending, mapping
from headrace.tensors.layout import LINE, Layout, empty_bytes, window
from headrace.tensors.source import Source
from headrace.tensors.spill import Spill


class State(Enum):
    """How the bytes are on the device."""

    ABSENT = auto()
    """Not at all, though a read into a ring may be under way."""
    LOADING = auto()
    """Being read into memory that a budget counts, to become resident. A lease waits for that, or is of a copy."""
    BORROWED = auto()
    """In part of a larger buffer, such as a ring."""
    ALLOCATED = auto()
    """In memory of their own, which no budget counts yet."""
    RESIDENT = auto()
    """Counted in a budget, and there to stay."""


class Packing(Protocol):
    def dequantize(self, packed: torch.Tensor, out: torch.Tensor, start: int = 0) -> None: ...
    def matrix(self, layout: Layout) -> Any: ...


class PackedForm(NamedTuple):
    """Quantized bytes, which `host` and `data` hold in place of the values."""

    source: Source
    packing: Packing
    matrices: dict[Layout, Any]

    def matrix(self, layout: Layout) -> Any:
        """How a product sees this view of the values, or None if it cannot."""
        if layout not in self.matrices:
            self.matrices[layout] = self.packing.matrix(layout)
        return self.matrices[layout]


class Arrival(Protocol):
    @property
    def is_complete(self) -> bool: ...
    def stream(self) -> torch.Tensor | None: ...
    def wait(self) -> torch.Tensor: ...
    def cancel(self) -> None: ...


class Owner(Protocol):
    lock: Any
    fused: bool
    """Whether products are computed from packed bytes."""

    @property
    def is_running(self) -> bool:
        """Whether the caller is the model's own forward or backward."""

    def fetch(self, storage: "LazyStorage") -> None:
        """Bring the bytes to the device."""

    def tracks(self, storage: "LazyStorage") -> bool:
        """Whether every use must go through `fetch`."""

    def scratch(self, nbytes: int) -> torch.Tensor:
        """Bytes on the device for a moment's use."""

    def note_moved(self, storage: "LazyStorage", unpacked: bool) -> None:
        """The storage has put its bytes somewhere else by itself."""

    def note_lent(self, lease: torch.Tensor | None) -> None:
        """An address has been given out. One inside `lease` must stay good while the block runs."""

    def note_replaced(self, storage: "LazyStorage", tensor: torch.Tensor, new: "LazyStorage") -> None:
        """`tensor`, which pointed into `storage`, now points into `new`."""


class Copied(NamedTuple):
    """Says that a storage is a cast or a copy of a tensor in another, from whose memory it is quicker to make."""

    base: Callable[[], "LazyStorage | None"]
    base_source: Source
    base_layout: Layout
    layout: Layout


def nobody() -> None:
    return None


class LazyStorage:
    def __init__(self, source: Source | None, nbytes: int, device: torch.device, spill: Spill) -> None:
        self.source, self.nbytes, self.device, self.spill = source, nbytes, device, spill
        self.misalignment = source.misalignment if source else 0
        self.host: torch.Tensor | None = None
        self.data: torch.Tensor | None = None
        self.state = State.ABSENT
        self.arrival: Arrival | None = None
        """While the state is LOADING, and `data` still None."""
        self.packed: PackedForm | None = None
        self.owner: Callable[[], Owner | None] = nobody
        self.table: Any = None
        """The owner's way to get some rows without the others, for an embedding or a stack of experts."""
        self.copied: Copied | None = None
        self.views: dict[Any, Any] = {}
        """Leases that hot operators keep of resident bytes. They are dropped before anything changes."""
        self._version = self._edits = 0
        self._lent = False
        """Whether `data` may be written to where torch does not see it."""
        self._is_lent_in_passes = False
        self._exposed: torch.Tensor | None = None
        """Bytes on the CPU whose address stood in for that of `data`."""
        self._checksum: torch.Tensor | None = None
        self._shared_with: torch.UntypedStorage | None = None
        self._pinned: torch.Tensor | None = None

    @classmethod
    def sharing(
        cls, tensor: torch.Tensor, start: int, end: int, device: torch.device, spill: Spill, aliased: bool = True
    ) -> "LazyStorage":
        """Begins with bytes of an ordinary tensor's storage. Unless `aliased`, its other users are of no concern."""
        storage, base = cls(None, end - start, device, spill), tensor.untyped_storage()
        data = window(tensor, start, end - start)
        storage.take(data, State.ALLOCATED if aliased and len(data) == base.nbytes() else State.BORROWED)
        if aliased and storage.data is not None:
            lending.note_window(base, data)
            storage._shared_with = base
        return storage

    # What is held

    @property
    def held_source(self) -> Source | None:
        """Of the bytes that are kept and moved."""
        return self.packed.source if self.packed else self.source

    @property
    def held_bytes(self) -> int:
        return self.packed.source.nbytes if self.packed else self.nbytes

    @property
    def is_resident(self) -> bool:
        """Or about to be."""
        return self.state is State.RESIDENT or self.arrival is not None

    @property
    def is_aliased(self) -> bool:
        """Whether a tensor that was there before this storage still shares its memory."""
        return self._shared_with is not None and lending.has_other_users(self._shared_with)

    def is_leased(self) -> bool:
        self.views.clear()
        return self.data is not None and torch_private.is_shared(self.data)

    def take(self, data: torch.Tensor, state: State = State.ALLOCATED) -> None:
        """Start with these bytes, on whatever device they are."""
        self.misalignment = data.data_ptr() % LINE
        if data.device == self.device:
            self.hold(data, state)
        else:
            self.host = data

    def hold(self, data: torch.Tensor, state: State) -> None:
        if data is not self.data:
            self.stop_loading()
            self.views.clear()
            self._version, self._lent, self._shared_with = torch_private.version_of(data), False, None
        self.data, self.state = data, state

    def start_loading(self, arrival: Arrival) -> None:
        self.arrival, self.state = arrival, State.LOADING

    def finish_loading(self) -> None:
        """After an error the state is still LOADING, and the next call tries again."""
        if arrival := self.arrival:
            self.hold(arrival.wait(), State.RESIDENT)

    def stop_loading(self) -> None:
        if arrival := self.arrival:
            self.arrival, self.state = None, State.ABSENT
            arrival.cancel()

    def hold_below(self, host: torch.Tensor | None) -> None:
        self.host = host

    def evict(self) -> None:
        if self.source is None and self.host is None:
            raise AssertionError("The only copy of a weight was about to be dropped.")
        self.stop_loading()
        self.views.clear()
        self.state, self.data, self._lent, self._shared_with = State.ABSENT, None, False, None

    def pack(self, packed_form: Callable[[Source], tuple[Source, Packing | None]]) -> None:
        """Hold the bytes packed from now on, if they are so in their source and nobody needs them otherwise."""
        if self.packed or not (self.source and self.source.packed) or self._is_lent_in_passes or self.is_leased():
            return
        self.sync()
        if self.source and self._exposed is None:
            source, packing = packed_form(self.source)
            self.evict()
            self.host, self.packed = None, PackedForm(source, packing, {}) if packing else None
            self.misalignment = source.misalignment

    def set_owner(self, owner: Owner | None) -> None:
        self.views.clear()
        self.owner, self.copied = nobody if owner is None else weakref.ref(owner), None
        self.table = None
        if owner is None:
            self.stop_loading()
            self.state = State.ALLOCATED if self.state is State.RESIDENT else self.state

    def disown(self) -> None:
        """Carry on without an owner, holding no more memory than it must."""
        self.set_owner(None)
        if not (self.is_leased() or self.is_aliased):
            self.sync()
            if self.source is not None:
                self.evict()
                self.host = None

    def pin(self) -> None:
        """Keep the bytes at their address for as long as this storage lives."""
        self.finish_loading()
        self._pinned = self.lease()[0]

    # Reading

    def _lock(self) -> AbstractContextManager[Any]:
        return owner.lock if (owner := self.owner()) else nullcontext()

    def lease(self) -> tuple[torch.Tensor, PackedForm | None]:
        """The held bytes on the device, for reading; and their form, if they are packed."""
        with self._lock():
            if self._exposed is not None:
                self.sync()
            owner, streamed = self.owner(), None
            if self.arrival:
                streamed = self.arrival.stream() if owner and owner.is_running and not self.table else None
                if streamed is None:
                    self.finish_loading()
            if owner:
                owner.fetch(self)
            if streamed is not None:
                return streamed, self.packed
            if self.data is not None:
                return self.data.detach(), self.packed
            if self.host is not None:
                return self.host.to(self.device), self.packed
        assert self.source is not None
        if base := self.base():
            assert self.copied
            out = empty_bytes(self.nbytes, self.device)
            self.copied.layout.view(out).copy_(self.copied.base_layout.view(base.read()))
            return out, None
        return self.source.read(self.device), None

    def base(self) -> "LazyStorage | None":
        """The storage that this one was copied from, if neither has changed since."""
        if self.copied is None or (base := self.copied.base()) is None or base._lent or base._exposed is not None:
            return None
        base.count_edits()
        return base if base.source is self.copied.base_source else None

    def read(self, out: torch.Tensor | None = None) -> torch.Tensor:
        """The values' bytes on the device, for reading."""
        data, packed = self.lease()
        if packed is None:
            return data if out is None else out.copy_(data)
        if out is None:
            out = owner.scratch(self.nbytes) if (owner := self.owner()) else empty_bytes(self.nbytes, self.device)
        packed.packing.dequantize(data, out)
        return out

    def keep_view(self, key: Any, make: Callable[[], Any]) -> Any:
        """What `make` gives, which is kept in `views` while the bytes are resident.

        It is found there under `key` only if its uses need no attention. Otherwise each must come through here.
        """
        with self._lock():
            owner, tracked = self.owner(), (key, "tracked")
            if owner and tracked in self.views:
                owner.fetch(self)
                if (view := self.views.get(tracked)) is not None:
                    return view
            view = make()
            if owner and self.state is State.RESIDENT and self._exposed is None:
                self.views[tracked if owner.tracks(self) else key] = view
            return view

    def snapshot(self, may_spill: bool = False) -> Source | None:
        """A source for today's bytes, whatever happens to the storage later. None if they are only in memory."""
        with self._lock():
            if self._lent and not may_spill and (owner := self.owner()) and owner.is_running:
                return None  # Comparing them would cost every pass.
            self.sync()
            if may_spill and self.source is None and not (self.is_leased() or self.is_aliased):
                self.save()
            return self.source

    def save(self, data: torch.Tensor | None = None) -> None:
        """Make sure that the bytes are in a file. `data` gives them to a storage that has none yet."""
        if self.source is None:
            data = next((held for held in (data, self.host, self.data) if held is not None), None)
            assert data is not None
            self.source = self.spill.write([data], self.misalignment)
            if self._lent:
                self._note_checksum(data)

    # Writing

    def edit(self) -> torch.Tensor:
        """A lease for writing."""
        with self._lock():
            lease = self._lease_unpacked()
            self.mark_dirty()
            return lease

    def blank(self) -> torch.Tensor | None:
        """Memory for `overwrite`, if `edit` would have to make the old values only to have them replaced."""
        return (
            self._allocate()
            if self._exposed is None and (self.packed or not (self.owner() or self.data is not None))
            else None
        )

    def overwrite(self, data: torch.Tensor) -> None:
        with self._lock():
            self._move_to(data, State.ALLOCATED)
            self.mark_dirty()

    def _allocate(self) -> torch.Tensor:
        with torch_private.outside_inference_mode():
            return empty_bytes(self.nbytes, self.device, 0 if self.packed else self.misalignment)

    def _lease_unpacked(self) -> torch.Tensor:
        if self._exposed is not None:
            self._take_back(self._exposed, will_write=True)
        self.finish_loading()
        owner = self.owner()
        if not self.packed and owner and (self.data is None or owner.is_running):
            return self.lease()[0]
        if not self.packed and self.data is not None:  # Nothing is evicted for it, so earlier addresses stay good.
            return self.data.detach()
        return self._move_to(self.read(self._allocate()), State.ALLOCATED)

    def _move_to(self, data: torch.Tensor, state: State) -> torch.Tensor:
        lease, unpacked = data.detach(), self.packed is not None
        self._stand_alone()
        if unpacked:
            self.host, self.packed, self.misalignment = None, None, data.data_ptr() % LINE
        if data.device == self.device:
            self.hold(data, state)
        else:
            self.host = data
            self.evict()
        if owner := self.owner():
            owner.note_moved(self, unpacked)
        return lease

    def _stand_alone(self) -> None:
        """Its bytes may come to differ from those that it was made from."""
        self.views.clear()
        self.copied, self.table = None, self.table if self.owner() else None

    def mark_dirty(self) -> None:
        """From now on only `data` is right."""
        self.source = self.host = self.copied = self.table = self._checksum = self._exposed = None
        self._edits += 1

    def count_edits(self) -> int:
        if self.data is not None and (version := torch_private.version_of(self.data)) != self._version:
            self._version = version
            if not self.packed:  # No lease of packed bytes is for writing.
                self.mark_dirty()
        return self._edits

    def lend(self) -> torch.Tensor:
        """A lease for someone whose writes torch does not see. The bytes are compared before they are dropped."""
        with self._lock():
            lease, owner = self._lease_unpacked(), self.owner()
            self.count_edits()
            if not (self._lent or lending.claim(lease, self)):
                self.views.clear()
                if torch_private.count_users(lease.untyped_storage()) <= 2 and not self.is_aliased:
                    lease = self._move_to(lending.at_a_new_address(lease, self), State.ALLOCATED)
            self._lent = True
            self._note_checksum(lease)
            if owner and owner.is_running:
                self._is_lent_in_passes = True
                owner.note_lent(lease)
            return lease

    def _note_checksum(self, data: torch.Tensor) -> None:
        if self._checksum is None and (self.source is not None or self.host is not None):
            self._checksum = lending.checksum(data)

    def address(self) -> torch.Tensor:
        """The bytes at an address, which between passes takes no memory: it may be one in a mapping of their file.

        The result keeps that address good, but is no lease.
        """
        with self._lock():
            if not self.packed:
                self.finish_loading()
            owner = self.owner()
            if not (owner and owner.is_running) and (self.data is None or self.packed) and self.nbytes:
                if self._exposed is None:
                    self._expose()
                assert self._exposed is not None
                return self._exposed
            self.lend()
            assert self.data is not None
            return self.data

    def _expose(self) -> None:
        self._stand_alone()
        if self.host is not None and self.host.is_cpu and not self.packed:
            self._note_checksum(self.host)
            self._exposed = self.host
        else:
            self.save()
            assert self.source is not None
            self._exposed = mapping.map_source(self.source, self.spill)
        if owner := self.owner():
            owner.note_lent(None)

    def sync(self) -> None:
        """Notice writes that did not go through a lazy tensor."""
        self.count_edits()
        if self._exposed is not None:
            self._take_back(self._exposed)
        has_copy = self.source is not None or self.host is not None
        if self.data is not None and has_copy and (self.is_aliased or (self._lent and not self._matches(self.data))):
            self.mark_dirty()

    def _matches(self, data: torch.Tensor) -> bool:
        return self._checksum is not None and torch.equal(self._checksum.cpu(), lending.checksum(data).cpu())

    def _take_back(self, exposed: torch.Tensor, will_write: bool = False) -> None:
        """While its user only reads, as a save in another thread does, it stays a copy that is looked at again."""
        if mapping.is_mapped(exposed):
            assert self.source is not None
            written = mapping.was_written(exposed, self.source)
        else:
            written = not self._matches(exposed)
        in_use, is_here = torch_private.is_shared(exposed), exposed.device == self.device
        if written or (will_write and in_use and is_here):
            self.mark_dirty()
            self._move_to(exposed if is_here else window(exposed.clone(), 0, len(exposed)), State.BORROWED)
            self._lent = is_here
        elif not in_use:
            self._exposed = None
