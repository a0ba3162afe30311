"""Brings the experts that a router has picked: several to a batch of reads, while those at hand are used."""

from collections.abc import Iterator, Sequence

import torch

from headrace.planning.plan import Need
from headrace.runtime.memory.expert_cache import ExpertCache
from headrace.runtime.memory.tiers import Tiers
from headrace.runtime.model.blocks import Block
from headrace.runtime.model.weights import Weight
from headrace.tensors.source import Source, Stored
from headrace.tensors.storage import State
from headrace.transfer.batch import Batch, Origin, room_for

BATCHES_IN_A_RING = 4


class ExpertLoader:
    """Not thread-safe: the store holds a lock."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self.cache = ExpertCache([block for block in tiers.blocks if block.need is Need.ROUTED])
        self._queued: dict[Batch, list[Block]] = {}

    @property
    def ring_bytes(self) -> int:
        return min(filter(None, self._tiers.routed.sizes), default=0)

    def cancel(self) -> None:
        self._queued = {}
        self._tiers.routed.cancel()

    def pick(self, experts: Sequence[Block]) -> None:
        """Tell the cache of a router's choice, and evict the experts that lose their places by it."""
        if beaten := self.cache.use(experts):
            self._tiers.place((weight for block in beaten for weight in block.weights), recycle=True)

    def prefetch(self, groups: Sequence[tuple[str, Sequence[Block]]]) -> None:
        """Start reading these groups of experts, in this order, and no others. Each has a name for the statistics."""
        queued: dict[Batch, list[Block]] = {}
        under_way = {block: batch for batch, blocks in self._queued.items() for block in blocks}
        for name, experts in groups:
            missing = []
            for block in filter(_is_absent, experts):
                if batch := under_way.get(block):
                    queued[batch] = self._queued[batch]
                else:
                    missing.append(block)
            queued.update(self._batches(missing, name))
        self._queued = queued
        self._tiers.routed.schedule(list(queued))
        self._tiers.routed.top_up()

    def _batches(self, experts: Sequence[Block], name: str) -> Iterator[tuple[Batch, list[Block]]]:
        route, limit = self._tiers.routed.route, self.ring_bytes // BATCHES_IN_A_RING
        blocks: list[Block] = []
        origins: list[Origin] = []
        size = 0
        for block in experts:
            own = _origins(block)
            # One that has to be cast or rearranged comes alone, as there is scratch memory for one.
            is_plain = not any(isinstance(origin, Source) and not isinstance(origin, Stored) for origin in own)
            nbytes = room_for(origin.nbytes for origin in own) if is_plain else limit + 1
            if blocks and size + nbytes > limit:
                yield Batch(origins, route, name), blocks
                blocks, origins, size = [], [], 0
            blocks.append(block)
            origins += own
            size += nbytes
        if blocks:
            yield Batch(origins, route, name), blocks

    def arrivals(self, experts: Sequence[Block], name: str) -> Iterator[dict[Block, torch.Tensor]]:
        """The bytes of experts of a stack: first of those at hand, then batch by batch. Each goes as the next comes."""
        at_hand = {block: data for block in experts if (data := block.weights[0].storage.data) is not None}
        absent = [block for block in experts if block not in at_hand]
        if at_hand:
            yield at_hand
            at_hand.clear()
        for blocks, batch, span in self._receive(absent, name):
            # Most only pass through the ring, and their storages need not hear of that.
            passing = {block: origin for block in blocks if (origin := _passing_origin(block.weights[0])) is not None}
            arrived = dict(zip(passing, batch.views(span, list(passing.values())), strict=True))
            staying = [block.weights[0] for block in blocks if block not in passing]
            self._tiers.distribute(staying, batch, span)
            arrived |= {self._tiers.blocks[weight.block]: weight.storage.data for weight in staying}  # type: ignore[misc]
            del span
            yield arrived
            arrived.clear()

    def load(self, expert: Block) -> None:
        """Give an expert's storages their bytes."""
        self.pick([expert])
        for _, batch, span in self._receive([expert] if _is_absent(expert) else [], expert.name):
            self._tiers.distribute(expert.weights, batch, span)

    def _receive(self, experts: Sequence[Block], name: str) -> Iterator[tuple[list[Block], Batch, torch.Tensor]]:
        tiers, absent = self._tiers, set(experts)
        while absent:
            tiers.evict()
            batch = next((batch for batch, blocks in self._queued.items() if not absent.isdisjoint(blocks)), None)
            if batch is None:
                tiers.ledger.misses += 1
                self.prefetch([(name, [block for block in experts if block in absent])])
                continue
            blocks = [block for block in self._queued.pop(batch) if block in absent]
            if all(id(origin) in batch.origin_ids for block in blocks for origin in _origins(block)):
                tiers.routed.schedule([batch, *self._queued])
                tiers.routed.claim(batch)
                tiers.routed.top_up()
                absent.difference_update(blocks)
                yield blocks, batch, tiers.routed.receive()


def _passing_origin(weight: Weight) -> Origin | None:
    """None if the expert has won a place in a tier that lacks it, or has to be cast or rearranged."""
    stays = weight.on_device or (weight.below is not None and weight.storage.host is None)
    return origin if not stays and isinstance(origin := weight.origin(), Stored | torch.Tensor) else None


def _is_absent(block: Block) -> bool:
    return any(weight.storage.state is State.ABSENT for weight in block.weights)


def _origins(block: Block) -> list[Origin]:
    absent = (weight.origin() for weight in block.weights if weight.storage.state is State.ABSENT)
    return [origin for origin in absent if origin is not None]
