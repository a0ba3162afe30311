"""Decides which experts each tier holds: those used most of late.

Of the policies replayed on real routing (benchmarks/expert_cache.py), this one is the closest to the best possible.
An expert gets in only by beating one that is there, on its uses before this pass. So a long prompt, which uses every
expert once, changes nothing.
"""

from collections.abc import Sequence

import torch

from headrace.runtime.model.blocks import Block
from headrace.tensors.layout import CPU

HALF_LIFE = 16
"""In passes."""
GROWTH = 2 ** (1 / HALF_LIFE)
MARGIN = 1.2
"""Getting in costs a copy, so near ties are left alone."""


class _Tier:
    def __init__(self, below: torch.device | None, experts: Sequence[Block]) -> None:
        """`below` is None for the device itself."""
        self._below = below
        self._members = {block for block in experts if self.has(block)}
        self._spare = 0
        self._weakest: list[Block] | None = None

    def has(self, block: Block) -> bool:
        return all(weight.below == self._below if self._below else weight.on_device for weight in block.weights)

    def _place(self, block: Block, held: bool) -> None:
        (self._members.add if held else self._members.discard)(block)
        for weight in block.weights:
            if not self._below:
                weight.on_device = held
            elif held or weight.below == self._below:
                weight.below = self._below if held else None

    def begin_pass(self) -> None:
        self._weakest = None

    def offer(self, block: Block, now: int) -> list[Block]:
        """Admit the block if it beats enough members, and return those."""
        if self._weakest is None:
            self._weakest = sorted(
                self._members, key=lambda member: (self._standing(member), member.index), reverse=True
            )
        weakest, beaten, room = self._weakest, list[Block](), self._spare
        size = 0 if block in self._members else _size(block)  # It kept its place while it was in a faster tier.
        while (
            room < size
            and weakest
            and (weakest[-1].counted == now or self._standing(weakest[-1]) * MARGIN < block.score)
        ):
            if (member := weakest.pop()).counted != now:
                beaten.append(member)
                room += _size(member)
        if room < size:
            weakest += reversed(beaten)
            return []
        self._spare = room - size
        for each in (*beaten, block):
            self._place(each, held=each is block)
        return beaten

    def _standing(self, member: Block) -> float:
        is_spare_copy = self._below and all(weight.on_device for weight in member.weights)
        return 0.0 if is_spare_copy or not self.has(member) else member.score


class ExpertCache:
    """It starts from what the plan holds, and keeps to the same number of bytes."""

    def __init__(self, experts: Sequence[Block]) -> None:
        self._experts = [block for block in experts if block.weights]
        self._now, self._step = 0, 1.0
        for block in self._experts:
            block.score, block.counted = min(block.weights[0].uses, 1) / (1 - 1 / GROWTH), -1
        lower = {weight.below for block in self._experts for weight in block.weights if weight.below}
        self._tiers = [_Tier(below, self._experts) for below in (None, *sorted(lower, key=lambda each: each == CPU))]

    def begin_pass(self) -> None:
        # Rather than shrink every score at each pass, later uses count for more.
        self._now, self._step = self._now + 1, self._step * GROWTH
        if self._step > 1e9:
            for block in self._experts:
                block.score /= self._step
            self._step = 1.0
        for tier in self._tiers:
            tier.begin_pass()

    def use(self, block: Block) -> list[Block]:
        """Record a use. Returns the experts that must now be put away."""
        if block.counted == self._now:
            return []
        beaten: list[Block] = []
        for tier in self._tiers:
            if tier.has(block):
                break
            beaten += tier.offer(block, self._now)
            if tier.has(block):
                break
        block.score, block.counted = block.score + self._step, self._now
        return beaten

    def tell_rates(self) -> None:
        """Write each expert's uses in a pass where the planner finds them."""
        for block in self._experts:
            for weight in block.weights:
                weight.uses = block.score / self._step * (1 - 1 / GROWTH)


def _size(block: Block) -> int:
    return sum(weight.cell.nbytes for weight in block.weights)
