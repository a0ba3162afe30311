"""The owner of a model's weights: brings a block to the device at its first use, and keeps the next ones coming."""

import logging
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from headrace import torch_private
from headrace.backends import Backend
from headrace.planning.order import Order
from headrace.planning.plan import Need, Plan, Tier
from headrace.runtime.memory.expert_loader import ExpertLoader
from headrace.runtime.memory.tiers import Tiers
from headrace.runtime.model.blocks import Block
from headrace.runtime.model.weights import Weight
from headrace.runtime.options import Options
from headrace.tensors.layout import whole_pages
from headrace.tensors.storage import LazyStorage, State
from headrace.transfer.batch import Batch
from headrace.transfer.ledger import Ledger

log = logging.getLogger("headrace")

LOANS_IN_BACKWARD = 4


class Store:
    """Whoever calls it holds `lock`."""

    def __init__(self, backend: Backend, second: Backend | None, ledger: Ledger, options: Options) -> None:
        self.backend, self.ledger = backend, ledger
        self.fused, self.cpu_experts = options.fused, options.cpu_experts
        self.tiers = Tiers(backend, second, ledger, options.reader)
        self.experts = ExpertLoader(self.tiers)
        self.lock = threading.RLock()
        self.threads: set[int] = set()
        """The threads that are inside a call of the model."""
        self.streaming = self.prefetching = False
        """Whether the plan has any ring, and whether it has one for blocks in their order."""
        self.stale = False
        self.is_between_passes = False
        """Whether a draft is borrowing resident weights, which says nothing about the order of a pass."""
        self.together = 0
        """The most ring that was seen to be needed at one time."""
        self.used_whole: weakref.WeakSet[LazyStorage] = weakref.WeakSet()
        """Weights that looked like tables, but that a pass needs whole."""
        self._weights: dict[LazyStorage, Weight] = {}
        self._order: Order[int] = Order([])
        self._current: Block | None = None
        self._entered: Sequence[Block] = ()
        self._entries = self._last = self._chain = 0
        self._loans: list[torch.Tensor] = []
        self._has_exposed = False

    def __del__(self) -> None:
        for storage in self._weights:
            storage.views.clear()  # A bound tensor there points back to its storage.

    @property
    def blocks(self) -> list[Block]:
        return self.tiers.blocks

    @property
    def weights(self) -> list[Weight]:
        return self.tiers.weights

    @property
    def recent(self) -> Sequence[int]:
        return self._order.seen

    # Changes of plan

    def invalidate(self, reason: str) -> None:
        """Have the next pass look at the model afresh."""
        if not self.stale:
            log.debug("A new plan is due: %s.", reason)
        self.stale = True

    def adopt(self, blocks: list[Block]) -> None:
        """Take charge of these blocks' weights, in place of the former ones."""
        weights = {weight.storage: weight for block in blocks for weight in block.weights}
        for storage in self._weights.keys() - weights.keys():
            if storage.owner() is self:
                storage.disown()
        for block in self.blocks:
            block.batch = None  # It holds the bytes of weights that are leaving, and a gate may hold the block.
        self.tiers.ordered.cancel()
        self.experts.cancel()
        for index, block in enumerate(blocks):
            block.index = index
            for weight in block.weights:
                weight.block = index
                weight.storage.set_owner(self)
        self._weights, self.tiers.blocks = weights, blocks
        self.tiers.unsettled, self.tiers.aliased = dict.fromkeys(weights.values()), {}
        self._order, self._current = Order([block.index for block in blocks if _is_foreseen(block)]), None

    def apply(self, plan: Plan, devices: Mapping[Tier, torch.device], at_once: Callable[[Block], bool]) -> None:
        self.interrupt()
        rings = plan.rings[plan.device_tier]
        self.streaming, self.prefetching = any(rings), bool(rings.ordered)
        for storage in self._weights:
            storage.views.clear()
        self.tiers.apply(plan, devices, at_once)
        self.experts = ExpertLoader(self.tiers)
        self.tiers.ordered.follow(_forecast(weakref.proxy(self), self._order))

    def interrupt(self) -> None:
        """Forget which block is in use, before weights are moved."""
        self._entered, self.tiers.running = (), []
        self.experts.cancel()
        self._current = None

    def abandon(self, components: set[str]) -> None:
        """Give up the weights of these components, as they are."""
        for weight in self.weights:
            if weight.storage.owner() is self and weight.component in components:
                weight.storage.set_owner(None)
                self._forget(weight)
        self.tiers.drop_rings()

    def _forget(self, weight: Weight) -> None:
        self.blocks[weight.block].weights.remove(weight)
        self._weights.pop(weight.storage)
        self.tiers.unsettled.pop(weight, None)
        self.tiers.aliased.pop(weight, None)

    def after_fork(self) -> None:
        """The parent's threads do not exist here, so what they held is abandoned."""
        self.lock = threading.RLock()
        self.threads &= {threading.get_ident()}
        self.tiers.start_streamers()
        self.invalidate("the process has forked")

    # Passes

    def begin_pass(self) -> None:
        self._order.begin_pass()
        self._loans.clear()
        if self.tiers.loading:
            self.tiers.finish_loading(wait=False)
        if self._has_exposed:
            for storage in list(self._weights):
                storage.sync()
            self._has_exposed = False
        if self.tiers.aliased:
            self.tiers.count_aliased()
            self.tiers.evict()

    def enter(self, blocks: Sequence[Block]) -> int:
        """A module with these blocks begins to run. Returns what `leave` takes. Neither needs the lock."""
        self._entered, self.tiers.running = blocks, []
        self._entries += 1
        return len(self._loans)

    def leave(self, earlier_loans: int) -> None:
        self._entered, self.tiers.running = (), []
        if self._loans and len(self.threads) <= 1:
            del self._loans[earlier_loans:]

    def keep_prefetching(self) -> None:
        """For a pass that is busy with something other than blocks in their order."""
        self._current = None
        self.tiers.evict()
        self.tiers.ordered.top_up()

    def ring_is_clogged(self) -> bool:
        """Whether leases that outlive their blocks are in the way, so that a new ring is called for."""
        lingering = (weight.storage for weight in self.tiers.unsettled if weight.block != self._last)
        return self.tiers.ordered.overflowed and any(storage.state is State.BORROWED for storage in lingering)

    # What storages ask of their owner

    @property
    def is_running(self) -> bool:
        return threading.get_ident() in self.threads or torch_private.in_backward()

    def tracks(self, storage: LazyStorage) -> bool:
        return self.prefetching or (self.streaming and self.blocks[self._weights[storage].block].need is Need.ROUTED)

    def scratch(self, nbytes: int) -> torch.Tensor:
        with self.lock:
            return self.tiers.scratch(nbytes)

    def fetch(self, storage: LazyStorage) -> None:
        if self.is_between_passes and storage.state is State.RESIDENT and not storage.table:
            return
        weight = self._weights[storage]
        block, is_absent = self.blocks[weight.block], storage.data is None
        if block.is_partial:
            return self._fetch_table(weight)
        if block.need is Need.ORDERED and block.counted != self._entries and self.prefetching and self.threads:
            block.count, block.counted = block.count + 1, self._entries
        if is_absent or not (block is self._current or block.index in self.tiers.running):
            block.streams |= is_absent
            self._arrive(block)

    def _arrive(self, block: Block) -> None:
        tiers, previous = self.tiers, self._current
        self._current, self._last = None, block.index
        tiers.running = [index for index in tiers.running if index != block.index]
        if tiers.unsettled or tiers.aliased:
            tiers.evict()
        if block.need is Need.ROUTED:
            self.experts.load(block)
            tiers.ordered.top_up()
        elif self.prefetching or block.streams:
            self._arrive_in_order(block, previous)
        if block in self._entered:
            tiers.running.append(block.index)
        self._current = block

    def _arrive_in_order(self, block: Block, previous: Block | None) -> None:
        streamer, batch = self.tiers.ordered, self.batch_of(block) if block.streams else None
        if not (batch or _is_foreseen(block)):
            return
        foreseen = self._order.see(block.index)
        if batch:
            self._note_need(previous, batch)
            foreseen &= streamer.claim(batch)
        if not foreseen:
            streamer.follow(_forecast(weakref.proxy(self), self._order), claimed=batch is not None)
        streamer.top_up()
        if batch:
            self.tiers.distribute(block.weights, batch, streamer.receive())

    def _note_need(self, previous: Block | None, batch: Batch) -> None:
        """An operator or a module that takes weights from several blocks needs them all in the ring at once."""
        overlaps = previous is not None and any(weight in self.tiers.unsettled for weight in previous.weights)
        self._chain = whole_pages(batch.nbytes) + (self._chain if overlaps else 0)
        if overlaps and self.threads and self._chain > self.together:
            self.together = self._chain
            if self.together > self.tiers.ordered.sizes[self.backend.has_vram]:
                self.invalidate("several blocks are needed at once")

    def batch_of(self, block: Block) -> Batch | None:
        passing = [weight for weight in block.weights if not weight.storage.is_resident]
        origins = [origin for weight in passing if (origin := weight.origin()) is not None]
        if not origins:
            block.streams, block.batch = bool(passing), None
        elif not (block.batch and block.batch.is_for(origins)):
            block.batch = Batch(origins, self.tiers.ordered.route, block.name)
        return block.batch

    def _fetch_table(self, weight: Weight) -> None:
        storage = weight.storage
        if threading.get_ident() in self.threads and (storage.data is None or storage.packed):
            self.used_whole.add(storage)
            self.invalidate(f"a pass needs all of {weight.name}")
        if storage.data is None:
            self.invalidate(f"{weight.name} is loaded whole")
            self._current = None
            self.tiers.bring_unplanned(weight)

    def note_lent(self, lease: torch.Tensor | None) -> None:
        if lease is None:
            self._has_exposed = True
        else:
            self._loans.append(lease)
            if not self.threads:  # In backward no module returns.
                del self._loans[:-LOANS_IN_BACKWARD]

    def note_moved(self, storage: LazyStorage, unpacked: bool) -> None:
        weight = self._weights[storage]
        if unpacked or self.blocks[weight.block].is_partial:
            self.invalidate(f"{weight.name} is held in another form")
            weight.below = None
        self._place_anew(weight, storage.nbytes if unpacked else 0)

    def note_replaced(self, storage: LazyStorage, tensor: torch.Tensor, new: LazyStorage) -> None:
        with self.lock:
            storage.views.clear()
            if new is storage or (weight := self._weights.get(storage)) is None:
                return
            uses = [slot.placeholder is tensor for slot in weight.slots]
            if not (uses and all(uses)):
                if any(uses):
                    self.invalidate(f"{weight.name} is no longer tied")
                return
            takes_over, growth = new.device == storage.device and not new.owner(), new.nbytes - storage.held_bytes
            if not takes_over or new.source is not None or growth:
                self.invalidate(f"{weight.name} has other bytes")
            self.tiers.running, self._current = [], None
            self.blocks[weight.block].batch = None
            storage.disown()
            if not takes_over:
                return self._forget(weight)
            self._weights[new], weight.storage, new.spill = self._weights.pop(storage), new, storage.spill
            new.set_owner(self)
            self._place_anew(weight, growth)

    def _place_anew(self, weight: Weight, growth: int) -> None:
        self.tiers.aliased.pop(weight, None)
        self.tiers.unsettled.pop(weight, None)
        self.tiers.evict()
        block = self.blocks[weight.block]
        block.streams, block.batch = True, None
        weight.on_device &= growth <= 0 or self.tiers.has_room(self.backend.device, growth)
        self.tiers.unsettled[weight] = None  # Not at once: the caller still holds the old bytes, or the new ones.
        self._current = None


def _is_foreseen(block: Block) -> bool:
    """Kept blocks stay out of the order, so that a draft model's passes do not disturb the forecast."""
    return block.need is Need.ORDERED and bool(block.weights) and not block.weights[0].keep


def _forecast(store: Store, order: Order[int]) -> Iterator[Batch | None]:
    for index in order.upcoming():
        if index is None:
            yield None
        elif (block := store.blocks[index]).streams and (batch := store.batch_of(block)):
            yield batch
