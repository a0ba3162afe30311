"""Decides which experts each tier holds: those used most of late.

Of the policies replayed on real routing (benchmarks/expert_cache.py), this one is the closest to the best possible.
An expert gets in only by beating one that is there, on its uses before this pass. So a long prompt, which uses every
expert once, changes nothing. It competes with those of its own size, and so can take over the loser's memory: fresh
pages would cost more than the read that they save.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter

import torch

from headrace.runtime.model.blocks import Block
from headrace.tensors.layout import CPU

HALF_LIFE = 2
"""In uses of the average expert, so that chance moves no more about where a token picks a smaller share."""
LARGEST_SHARE = 1 / 8
"""So the half-life is 16 passes at least. A prompt uses all experts, and says no more of the future for that."""
MARGIN = 1.2
"""Getting in costs a copy, so near ties are left alone."""


_score = attrgetter("score")


class _Tier:
    def __init__(self, below: torch.device | None, sizes: Mapping[Block, int], fastest: "_Tier | None") -> None:
        """`below` is None for the device itself."""
        self._below, self._sizes, self._faster = below, sizes, fastest.members if fastest else {}
        self.members: dict[Block, None] = {
            block: None
            for block in sizes
            if all(weight.below == below if below else weight.on_device for weight in block.weights)
        }
        self._weakest: defaultdict[int, list[Block]] | None = None
        """The members of each size, with the weakest last."""

    def _place(self, block: Block, held: bool) -> None:
        if held:
            self.members[block] = None
        else:
            del self.members[block]
        for weight in block.weights:
            if not self._below:
                weight.on_device = held
            elif held or weight.below == self._below:
                weight.below = self._below if held else None

    def begin_pass(self) -> None:
        self._weakest = None

    def offer(self, block: Block, now: int) -> Block | None:
        """Admit the block if it beats a member, and return that one."""
        if self._weakest is None:
            self._weakest = defaultdict(list)
            for member in sorted(self.members, key=self._standing if self._faster else _score)[::-1]:
                self._weakest[self._sizes[member]].append(member)
        weakest = self._weakest[self._sizes[block]]
        while weakest and weakest[-1].counted == now:
            weakest.pop()
        if not weakest or self._standing(weakest[-1]) * MARGIN >= block.score:
            return None
        self._place(beaten := weakest.pop(), held=False)
        self._place(block, held=True)
        return beaten

    def _standing(self, member: Block) -> float:
        return 0.0 if member in self._faster else member.score  # A second copy is the first to go.


class ExpertCache:
    """It starts from what the plan holds, and keeps to the same number of bytes."""

    def __init__(self, experts: Sequence[Block]) -> None:
        self._experts = [block for block in experts if block.weights]
        self._now = self._used = 0
        self._scale, self._step = 1.0, 0.0
        for block in self._experts:
            block.score, block.counted = min(block.weights[0].uses, 1), -1
        lower = {weight.below for block in self._experts for weight in block.weights if weight.below}
        sizes = {block: sum(weight.storage.held_bytes for weight in block.weights) for block in self._experts}
        self._tiers = [_Tier(None, sizes, None)]
        self._tiers += [_Tier(below, sizes, self._tiers[0]) for below in sorted(lower, key=CPU.__eq__)]

    def begin_pass(self) -> None:
        # Rather than shrink every score at each pass, later uses count for more.
        share = min(self._used / len(self._experts), LARGEST_SHARE) if self._used else LARGEST_SHARE
        self._step = self._scale * (2 ** (share / HALF_LIFE) - 1)
        self._now, self._used, self._scale = self._now + 1, 0, self._scale + self._step
        if self._scale > 1e9:
            for block in self._experts:
                block.score /= self._scale
            self._scale, self._step = 1.0, self._step / self._scale
        for tier in self._tiers:
            tier.begin_pass()

    def use(self, picked: Sequence[Block]) -> list[Block]:
        """Record that these experts are used. Returns those that must now be evicted."""
        picked = [block for block in picked if block.counted != self._now]
        for block in picked:
            block.counted = self._now
        self._used += len(picked)
        beaten: list[Block] = []
        for block in picked:
            for tier in self._tiers:
                if block not in tier.members and (loser := tier.offer(block, self._now)):
                    beaten.append(loser)
                if block in tier.members:
                    break
            block.score += self._step
        return beaten

    def tell_rates(self) -> None:
        """Write each expert's uses in a pass where the planner finds them."""
        for block in self._experts:
            for weight in block.weights:
                weight.uses = block.score / self._scale
