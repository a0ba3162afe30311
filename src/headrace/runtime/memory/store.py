"""Brings a block to the device when it is needed, and keeps the next ones coming."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from headrace import torch_private
from headrace.backends import Backend
from headrace.planning.order import Order
from headrace.planning.plan import Need, Plan
from headrace.runtime.experts.cache import ExpertCache
from headrace.runtime.memory.residence import Residence
from headrace.runtime.memory.weights import Weight
from headrace.runtime.model.blocks import Block
from headrace.tensors.cell import Cell, nobody
from headrace.tensors.layout import whole_pages, window
from headrace.tensors.source import Source, Stored
from headrace.torch_private import never_compiled
from headrace.transfer.cargo import Cargo
from headrace.transfer.ledger import Ledger


class Store:
    def __init__(self, backend: Backend, second: Backend | None, ledger: Ledger, reader: str) -> None:
        self.backend, self.ledger = backend, ledger
        self.residence = Residence(backend, second, ledger, reader)
        self.lock = threading.RLock()
        self.threads: set[int] = set()
        """The threads that are inside a call of the model."""
        self.experts = ExpertCache([])
        self.streaming = False
        self.stale = False
        """Whether weights have changed in a way that needs a new plan."""
        self.entries = 0
        """How many times a gate with weights has been entered."""
        self.together = 0
        """The most ring that was seen to be needed at one time."""
        self.used_whole: weakref.WeakSet[Cell] = weakref.WeakSet()
        """Weights that looked like tables, but that a pass needs whole."""
        self._order: Order[int] = Order([])
        self._current: Block | None = None
        self._last = self._chain = 0
        self._loans: deque[torch.Tensor] = deque(maxlen=4)

    @property
    def blocks(self) -> list[Block]:
        return self.residence.blocks

    @property
    def weights(self) -> list[Weight]:
        return self.residence.weights

    @property
    def recent(self) -> Sequence[int]:
        return self._order.seen

    @property
    def _in_a_pass(self) -> bool:
        return threading.get_ident() in self.threads

    # Changes of plan

    def adopt(self, blocks: list[Block]) -> None:
        """Take charge of these blocks' weights, in place of the former ones."""
        cells = {weight.cell for block in blocks for weight in block.weights}
        for weight in self.weights:
            weight.forget_views()
            if weight.cell not in cells and weight.cell.keeper() is weight:
                weight.cell.disown()
        for block in self.blocks:
            block.cargo = None  # It holds the bytes of weights that are leaving, and the expert cache holds the block.
        for index, block in enumerate(blocks):
            block.index = index
            for weight in block.weights:
                weight.block = index
                weight.attach(self)
        self.residence.ordered.cancel()
        self.residence.routed.cancel()
        self.residence.blocks = blocks
        self.residence.visitors = dict.fromkeys(self.weights)
        self._order, self._current = Order([block.index for block in blocks if _is_foreseen(block)]), None

    def apply(self, plan: Plan, at_once: Callable[[Block], bool]) -> None:
        self.interrupt()
        self.streaming = any(plan.rings[plan.device_tier])
        self.residence.apply(plan, at_once)
        self.experts = ExpertCache([block for block in self.blocks if block.need is Need.ROUTED])
        self.residence.ordered.follow(_forecast(weakref.proxy(self), self._order))

    def interrupt(self) -> None:
        """Forget which block is in use, before weights are moved."""
        self._loans.clear()
        self._current = None

    def abandon(self, names: set[str]) -> None:
        """Give up the weights of these components, as they are."""
        for weight in self.weights:
            if weight.cell.keeper() is weight and weight.component in names:
                weight.forget_views()
                weight.cell.keeper, weight.cell.resident, weight.home = nobody, False, nobody
                self._forget(weight)
        self.residence.drop_rings()

    def _forget(self, weight: Weight) -> None:
        self.blocks[weight.block].weights.remove(weight)
        self.residence.visitors.pop(weight, None)

    def after_fork(self) -> None:
        """The parent's threads do not exist here, so what they held is abandoned."""
        self.lock = threading.RLock()
        self.threads &= {threading.get_ident()}
        self.residence.start_streamers()
        self.stale = True

    # Blocks

    def arrive(self, block: Block) -> None:
        """Have the block's weights on the device, and read ahead. The caller holds the lock."""
        if block is self._current:
            return
        previous, self._current, self._last = self._current, None, block.index
        residence = self.residence
        if block.need is Need.ROUTED and (beaten := self.experts.use(block)):
            residence.put_away(weight for each in beaten for weight in each.weights)
        elif residence.visitors:
            residence.tidy()
        if self.streaming or block.streams:
            cargo = self.cargo(block) if block.streams else None
            if _is_foreseen(block):
                self._arrive_in_order(block, cargo, previous)
            elif cargo:
                residence.routed.claim(cargo)
                residence.routed.top_up()
                residence.ordered.top_up()
                self._unload(block, cargo, residence.routed.receive())
        self._current = block

    def _arrive_in_order(self, block: Block, cargo: Cargo | None, previous: Block | None) -> None:
        streamer, foreseen = self.residence.ordered, self._order.see(block.index)
        if cargo:
            self._note_need(previous, cargo)
            foreseen &= streamer.claim(cargo)
        if not foreseen:
            streamer.follow(_forecast(weakref.proxy(self), self._order), claimed=cargo is not None)
        streamer.top_up()
        if cargo:
            self._unload(block, cargo, streamer.receive())

    def expect(self, experts: Sequence[Weight]) -> None:
        """Start reading the experts that are about to be asked for, in this order."""
        with self.lock:
            self._current = None
            self.residence.tidy()
            blocks = [self.blocks[weight.block] for weight in experts if weight.cell.data is None]
            self.residence.routed.follow(filter(None, map(partial(Store.cargo, weakref.proxy(self)), blocks)))
            self.residence.routed.top_up()

    def read_now(self, wanted: Sequence[tuple[Stored, torch.Tensor]]) -> None:
        with self.lock:
            self.residence.routed.cancel()
            self.residence.routed.fill(wanted)

    def _note_need(self, previous: Block | None, cargo: Cargo) -> None:
        """An operator that takes weights from several blocks needs them all in the ring at once."""
        overlaps = previous is not None and any(weight in self.residence.visitors for weight in previous.weights)
        self._chain = whole_pages(cargo.nbytes) + (self._chain if overlaps else 0)
        if overlaps and self.threads and self._chain > self.together:
            self.together = self._chain
            self.stale |= self.together > self.residence.ordered.sizes[self.backend.has_vram]

    def ring_is_clogged(self) -> bool:
        """Whether views that outlive their blocks are in the way, so that a new ring is called for."""
        lingering = (weight for weight in self.residence.visitors if weight.block != self._last)
        return self.residence.ordered.overflowed and any(weight.cell.borrowed for weight in lingering)

    def cargo(self, block: Block) -> Cargo | None:
        origins = [origin for each in block.weights if not each.cell.resident and (origin := each.origin()) is not None]
        if not origins:
            block.streams = not all(weight.cell.resident for weight in block.weights)
            block.cargo = None
        elif not (block.cargo and block.cargo.is_for(origins)):
            block.cargo = Cargo(origins, self.residence.ordered.route, block.name)
        return block.cargo

    def _unload(self, block: Block, cargo: Cargo, span: torch.Tensor) -> None:
        def part(origin: Source | torch.Tensor) -> torch.Tensor:
            return window(span, int(span.storage_offset()) + cargo.places.get(id(origin), 0), origin.nbytes)

        for weight in block.weights:
            if weight.cell.data is None and (origin := weight.origin()) is not None:
                self.residence.visitors[weight] = None
                if isinstance(origin, Stored | torch.Tensor):
                    data = part(origin)
                else:
                    data = origin.evaluate(span.device, part, self.work_space(origin.nbytes))
                weight.cell.hold(data, borrowed=True)

    def work_space(self, nbytes: int) -> torch.Tensor:
        """Bytes on the device, inside the budget, for as long as a tensor points into them."""
        with self.lock:
            taken = self.residence.scratch.take(nbytes) if self.residence.scratch else None
        return taken[0] if taken else self.ledger.on_device(self.backend, nbytes)

    # What placeholders ask of their weights

    @never_compiled
    def load(self, weight: Weight) -> torch.Tensor:
        with self.lock:
            if (keeper := weight.cell.keeper()) is not weight:  # Another thread has just made a new plan.
                return keeper.home().load(keeper) if isinstance(keeper, Weight) else weight.cell.load()
            block = self.blocks[weight.block]
            if block.is_partial:
                self._load_table(weight)
            elif block is not self._current or weight.cell.data is None:
                self._current = None if block is self._current else self._current
                block.streams |= weight.cell.data is None
                if block.need is Need.ORDERED and block.counted != self.entries:
                    block.count, block.counted = block.count + bool(self.threads), self.entries
                self.arrive(block)
            assert weight.cell.data is not None
            return weight.cell.data.detach()

    def _load_table(self, weight: Weight) -> None:
        is_absent = weight.cell.data is None
        if self._in_a_pass and (is_absent or weight.packing):
            self.used_whole.add(weight.value_cell)
            self.stale = True
        if is_absent:
            self.stale, self._current = True, None
            self.residence.bring_unplanned(weight)

    def in_use(self, weight: Weight) -> torch.Tensor | None:
        if not self._in_a_pass and not torch_private.in_backward():
            return None
        self._loans.append(data := self.load(weight))
        return data

    def end_loans(self) -> None:
        self._loans.clear()

    def replace(self, weight: Weight, tensor: torch.Tensor, cell: Cell) -> None:
        with self.lock:
            weight.forget_views()
            old = weight.cell
            if cell is old:
                return
            if any(slot.placeholder is not tensor for slot in weight.slots):
                self.stale |= any(slot.placeholder is tensor for slot in weight.slots)
                return
            takes_over = cell.device == old.device and not cell.keeper()
            self.stale |= not takes_over or cell.source is not None or cell.nbytes != old.nbytes
            block, self._current = self.blocks[weight.block], None
            block.streams, block.cargo = True, None
            old.disown()
            if not takes_over:
                self._forget(weight)
                return
            weight.cell, cell.spill = cell, old.spill
            weight.attach(self)
            growth = cell.nbytes - old.nbytes
            weight.on_device &= growth <= 0 or self.residence.has_room(cell.device, growth)
            del old
            self.residence.put_away([weight])


def _is_foreseen(block: Block) -> bool:
    """Kept blocks stay out of the order, so that a draft model's passes do not disturb the forecast."""
    return block.need is Need.ORDERED and bool(block.weights) and not block.weights[0].keep


def _forecast(store: Store, order: Order[int]) -> Iterator[Cargo | None]:
    for index in order.upcoming():
        if index is None:
            yield None
        elif (block := store.blocks[index]).streams and (cargo := store.cargo(block)):
            yield cargo
