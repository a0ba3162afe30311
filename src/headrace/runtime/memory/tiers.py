"""Holds each weight in the tier where the plan wants it.

A weight that is on the device without being resident is evicted when the next block arrives, unless a lease on it is
alive. So nothing has to be given back, and a call that fails leaves nothing to repair.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from itertools import islice

import torch

from headrace.backends import Backend, host, making_rings
from headrace.planning.plan import Need, Plan, Rings, Tier
from headrace.runtime.memory.filling import fetch, start_loading
from headrace.runtime.model.blocks import Block
from headrace.runtime.model.weights import Weight, files_of
from headrace.tensors.layout import CPU, LINE, PAGE, empty_bytes
from headrace.tensors.source import Stored
from headrace.tensors.storage import LazyStorage, State
from headrace.torch_private import outside_inference_mode
from headrace.transfer import gds
from headrace.transfer.batch import Batch, Route
from headrace.transfer.ledger import Ledger
from headrace.transfer.ring import Ring
from headrace.transfer.streamer import Streamer

RECENT_ALIASES = 4
"""After `weight.data = tensor`, the tensor is mostly about to go. So the latest are looked at at every eviction."""
TRIM_EVERY = 32 << 20


class Tiers:
    """Not thread-safe: the store holds a lock."""

    def __init__(self, backend: Backend, second: Backend | None, ledger: Ledger, reader: str) -> None:
        self.backend, self.second, self.ledger, self._reader = backend, second, ledger, reader
        if second:
            second.has_stamps = False  # Its clock cannot be compared with the device's.
        self.blocks: list[Block] = []
        self.unsettled: dict[Weight, None] = {}
        """Weights that are not, or may not be, where the plan wants them."""
        self.aliased: dict[Weight, None] = {}
        """Weights that have to stay where they are, since a tensor of the user's shares their memory."""
        self.running: list[int] = []
        """The blocks that the running module has used. They stay until it returns."""
        self.loading: list[LazyStorage] = []
        """Storages that are, or lately were, being read in the background."""
        self._scratch: Ring | None = None
        self._spare: defaultdict[tuple[int, int], list[torch.Tensor]] = defaultdict(list)
        self._budgets: dict[torch.device, int] = {}
        self._staging = self._untrimmed = 0
        self.start_streamers()

    def start_streamers(self) -> None:
        self.ordered = Streamer.for_owner(self, self.backend, self.ledger, self._reader)
        self.routed = Streamer.for_owner(self, self.backend, self.ledger, self._reader)

    @property
    def weights(self) -> list[Weight]:
        return [weight for block in self.blocks for weight in block.weights]

    @property
    def staged(self) -> bool:
        return self.ordered.route is not Route.STRAIGHT

    def check_readable(self, weights: Iterable[Weight]) -> None:
        if not self.staged:
            gds.register(files_of(weights), self.backend.device)

    # Changes of plan

    def apply(self, plan: Plan, devices: Mapping[Tier, torch.device], at_once: Callable[[Block], bool]) -> None:
        """Let go first and take afterwards, so that budgets hold on the way.

        A block for which `at_once` is false becomes resident when it first passes through the ring.
        """
        weights = self.weights
        for weight in weights:
            weight.on_device = plan.tiers.get(weight.name) is plan.device_tier
            weight.below = devices[plan.below[weight.name]] if weight.name in plan.below else None
        self._budgets = {CPU: 0} | {devices[tier]: size for tier, size in plan.budgets.items()}
        now = [weight for block in self.blocks if at_once(block) for weight in block.weights if weight.on_device]
        now += {weight for weight in weights if weight.on_device and _is_misplaced(weight)} - {*now}
        wanted = [weight for weight in now if not weight.storage.is_resident]
        wanted_below = [weight for weight in weights if self._is_wanted_below(weight)]

        staging, landing = plan.rings[Tier.RAM], plan.rings.get(Tier.VRAM, Rings())
        self._staging = staging.ordered
        if self.backend.has_vram and plan.below.keys() | {weight.name for weight in now} >= plan.tiers.keys():
            staging = Rings()  # No pass will read from disk.
        sizes = list(zip((self.ordered, self.routed), zip(staging, landing, strict=True), strict=True))
        for streamer, wanted_sizes in sizes:
            if streamer.sizes != wanted_sizes or streamer.overflowed:
                streamer.close()
            elif wanted or wanted_below or any(map(_is_misplaced, weights)):
                streamer.cancel()
        if self._scratch and self._scratch.nbytes != plan.scratch:
            self._scratch = None

        self.place(weights)
        self._fill(wanted, wanted_below)
        if self.backend.has_vram and self.routed.sizes[0] != staging.routed:
            self.ordered.cancel()  # Its copies may be reading weights that are about to be unpinned.
        with making_rings(self.backend):  # Where pinning is scarce: every byte from disk passes through a ring.
            for streamer, wanted_sizes in sizes:
                if streamer.sizes != wanted_sizes or not any(wanted_sizes):
                    streamer.open(*wanted_sizes)
        if plan.scratch and not self._scratch:
            self._scratch = Ring(self.ledger.on_device(self.backend, plan.scratch))

    def bring_all(self) -> None:
        """Make every weight resident, whatever the plan says. Experts leave the cache and come in whole stacks."""
        self.drop_rings()
        for weight in self.weights:
            weight.on_device, weight.below = bool(weight.slots), None
        self.place(self.weights)
        self._fill([weight for weight in self.weights if weight.on_device], [])
        self.finish_loading()

    def finish_loading(self, wait: bool = True) -> None:
        """Take over what has been read in the background. Unless `wait`, only what is complete."""
        for storage in self.loading:
            if storage.arrival and (wait or storage.arrival.is_complete):
                storage.finish_loading()
        self.loading = [storage for storage in self.loading if storage.arrival]

    def bring_unplanned(self, wanted: Weight) -> None:
        """Bring a weight that no ring was planned for, departing from the plan as far as the budget requires."""
        device, nbytes = self.backend.device, wanted.storage.held_bytes + PAGE
        self.evict()
        self.ordered.cancel()
        if not self.has_room(device, nbytes):
            self.drop_rings()
        for weight in sorted(self.weights, key=lambda weight: (weight.storage.source is None, weight.uses)):
            if weight.storage.is_resident and not weight.keep and not self.has_room(device, nbytes):
                weight.on_device = False
                self.place([weight])
        self.unsettled[wanted] = None
        for storage, data in fetch([wanted.storage], self.backend, self.ledger, self._read_into, on_host=False):
            storage.hold(data, State.ALLOCATED)

    def drop_rings(self) -> None:
        self.ordered.close()
        self.routed.close()
        self._scratch = None
        self._spare.clear()

    def _fill(self, wanted: list[Weight], wanted_below: list[Weight]) -> None:
        absent = {weight.storage: weight for weight in wanted if weight.storage.state is State.ABSENT}
        if not self.backend.has_vram:  # A pass can do without an embedding, whose rows it reads by themselves.
            in_order = sorted(absent, key=lambda storage: self.blocks[absent[storage].block].need is Need.ROWS)
            start_loading(in_order, self.backend, self.ledger, self._reader)
            self.loading = [weight.storage for weight in self.weights if weight.storage.arrival]
        rest = [storage for storage in absent if not storage.arrival]
        for storage, data in fetch(rest, self.backend, self.ledger, self._read_into, on_host=False):
            storage.hold(data, State.RESIDENT)
            self._settle(absent[storage])
        for backend in filter(None, (self.second, self.backend)):
            device = backend.device if backend is self.second else CPU
            storages = [one.storage for one in wanted_below if one.below == device and self._is_wanted_below(one)]
            for storage, data in fetch(storages, backend, self.ledger, self._read_into, on_host=device == CPU):
                storage.hold_below(data)

    def _is_wanted_below(self, weight: Weight) -> bool:
        return weight.below is not None and (_is_misplaced(weight) or not self.ledger.counts(weight.storage.host))

    def _read_into(self, wanted: Sequence[tuple[Stored, torch.Tensor]]) -> None:
        device = wanted[0][1].device
        if self.second and device == self.second.device:
            self.ordered.close()  # Its share of RAM is borrowed.
            with closing(Streamer(self.second, self.ledger, self._reader)) as streamer:
                streamer.open(self._staging, 0)
                streamer.fill(wanted)
            if filled := self.second.mark():
                filled.synchronize()  # Later copies out of it may come from any thread and stream.
            return
        if device != CPU and not self.ordered.sizes[0]:
            self.ordered.open(self._staging, 0)
        self.ordered.fill(wanted)

    # Arriving

    def scratch(self, nbytes: int) -> torch.Tensor:
        """Bytes on the device for as long as a tensor points into them. Those that no plan foresaw are activations."""
        if self._scratch and (taken := self._scratch.take(nbytes)):
            return taken[0]
        with outside_inference_mode():
            return empty_bytes(nbytes, self.backend.device)

    def distribute(self, weights: Iterable[Weight], batch: Batch, span: torch.Tensor) -> None:
        """Give these weights their parts of a batch that has landed."""
        for weight in weights:
            if weight.storage.state is State.ABSENT and (origin := weight.origin()) is not None:
                self.unsettled[weight] = None
                if isinstance(origin, Stored | torch.Tensor):
                    data = batch.part(span, origin)
                else:
                    origin.with_leaves(lambda leaf: batch.part(span, leaf)).read_into(
                        data := self.scratch(origin.nbytes)
                    )
                weight.storage.hold(data, State.BORROWED)

    # Leaving

    def place(self, weights: Iterable[Weight], recycle: bool = False) -> None:
        """Bring these weights into line with where they are wanted, reading nothing.

        With `recycle`, the memory of those that leave is kept for others of their size: fresh pages are slow.
        """
        self.unsettled = dict.fromkeys(sorted([*self.unsettled, *weights], key=lambda weight: weight.on_device))
        self.evict()
        if not recycle:
            self._spare.clear()

    def evict(self) -> None:
        for weight in list(islice(reversed(self.aliased), RECENT_ALIASES)):
            self._look_at_alias(weight)
        for weight in list(self.unsettled):
            if weight.block not in self.running and self._settle(weight):
                del self.unsettled[weight]

    def count_aliased(self) -> None:
        """Those that are still aliased when a pass begins will stay so, and count against the budget."""
        for weight in list(self.aliased):
            if self._look_at_alias(weight) and weight.storage.data is not None:
                self.ledger.count(weight.storage.data)

    def _look_at_alias(self, weight: Weight) -> bool:
        if not (is_aliased := weight.storage.is_aliased):
            self.unsettled[weight] = self.aliased.pop(weight)
        return is_aliased

    def _settle(self, weight: Weight) -> bool:
        """False if the weight is still in use."""
        storage = weight.storage
        if storage.arrival and not weight.on_device:
            storage.stop_loading()
            self.blocks[weight.block].streams = True
        if storage.data is not None and not (weight.on_device and storage.state is State.RESIDENT):
            if weight.on_device and storage.state is State.ALLOCATED:
                storage.hold(self.ledger.count(storage.data), State.RESIDENT)
            elif storage.is_leased():
                return False
            else:
                storage.sync()
                if storage.is_aliased:
                    self.aliased[weight] = None
                elif weight.on_device:
                    storage.hold(
                        self._allocate(storage.held_bytes, storage.misalignment).copy_(storage.data), State.RESIDENT
                    )
                else:
                    self._leave_device(weight)
        if storage.host is not None and _is_misplaced(weight):
            is_resident = storage.state is State.RESIDENT
            if is_resident or not weight.on_device:
                storage.sync()
                moved = self._copy_below(weight, storage.host) if storage.host is not None else None
                if moved is None and not is_resident:
                    storage.save()
                storage.hold_below(moved)
                self.blocks[weight.block].batch = None
        return True

    def _leave_device(self, weight: Weight) -> None:
        """The tier below takes the bytes if the plan has them there. Only dirty ones are ever written to a file."""
        storage, block, data = weight.storage, self.blocks[weight.block], weight.storage.data
        assert data is not None
        is_dirty = storage.source is None
        if storage.host is None and (weight.below or is_dirty):
            block.batch = None
            storage.hold_below(self._copy_below(weight, data))
            if storage.host is None:
                storage.save()
        if block.need is Need.ROUTED and data.is_cpu and storage.state is State.RESIDENT and not is_dirty:
            self._spare[len(data), data.data_ptr() % LINE].append(data)
        block.streams = True
        storage.evict()
        self._untrimmed += is_dirty and len(data)
        if self._untrimmed >= TRIM_EVERY:  # Edits make their results on the heap, which would keep them all.
            del data
            self._untrimmed = 0
            host.trim_heap()

    def _allocate(self, nbytes: int, misalignment: int) -> torch.Tensor:
        if spare := self._spare.get((nbytes, misalignment)):
            return spare.pop()
        for spare in self._spare.values():
            while spare and not self.has_room(CPU, nbytes):
                spare.pop()
        return self.ledger.on_device(self.backend, nbytes, misalignment)

    def _copy_below(self, weight: Weight, data: torch.Tensor) -> torch.Tensor | None:
        if weight.below is None or not self.has_room(weight.below, data.numel()):
            return None
        if self.second and weight.below == self.second.device:
            return self.ledger.on_device(self.second, data.numel()).copy_(data)
        return self.ledger.on_host(self.backend, data.numel()).copy_(data)

    def has_room(self, device: torch.device, nbytes: int) -> bool:
        return self.ledger.gauge(device).held + nbytes <= self._budgets[device]


def _is_misplaced(weight: Weight) -> bool:
    """Whether a tier below the device has the weight, but should not."""
    return weight.storage.host is not None and weight.storage.host.device != weight.below
