"""Chooses the weights that each tier holds, beside its rings.

A pass uses weights in a cycle, so evicting the least recently used would never hit. Instead a fixed subset stays,
spread evenly over the pass so that there is always something to compute while the rest is on its way.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from headrace.errors import BudgetError
from headrace.planning.plan import BlockSize, Need, Plan, Rings, Tier, takes_turns
from headrace.planning.rings import (
    DEEP,
    SHALLOW,
    SMALLEST_GOOD_RING,
    STAGING,
    Blocks,
    good_rings,
    least_rings,
    typical_size,
)
from headrace.planning.sizes import format_size

GOLDEN = (5**0.5 - 1) / 2
SMALLEST_STAGING = 64 << 10


@dataclass(frozen=True)
class Planner:
    blocks: Blocks
    """In the order of a pass."""
    fixed: Mapping[str, int]
    together: int = 0
    """The most ring that one operator was seen to need."""
    one_memory: bool = False
    """Whether the device's memory is RAM, and yet weights are copied to it. Each ring is then there twice."""
    staged: bool = True
    """Whether reads for a GPU pass through RAM."""
    slow_disk: bool = False
    """Whether passes were seen to do little but wait for the disk."""

    def plan(self, device: str, budgets: Mapping[Tier, int], options: Mapping[Tier, str] | None = None) -> Plan:
        """`budgets` go from the fastest tier down. `options` names the option behind each, if it is not the tier."""
        top, budget = next(iter(budgets.items()))
        least = (replace(self, together=0) if self.together else self).least_on_device()
        _require((options or {}).get(top, top.value), budget, least)
        resident, ring, scratch = self._fill_device(budget, self._depth(budgets))
        rings, below = {top: ring}, dict[str, Tier]()
        if self.one_memory:
            rings[Tier.RAM] = Rings(max(ring.ordered, SMALLEST_STAGING), ring.routed)
        elif top is Tier.VRAM:
            second = self._fill_second(resident, budgets)
            if budgets[Tier.RAM] < sum(self._least_staging(resident, second)):
                _require("ram", budgets[Tier.RAM], self.least_in_ram(budgets))
            in_ram, rings[Tier.RAM] = self._fill_ram(resident, second, budgets[Tier.RAM])
            below = dict.fromkeys(second, Tier.VRAM2) | dict.fromkeys(in_ram, Tier.RAM)
        names = (weight.name for block in self.blocks for weight in block.weights)
        tiers = {name: top if name in resident else below.get(name, Tier.DISK) for name in names}
        return Plan(device, self.blocks, tiers, below, dict(budgets), rings, scratch, dict(self.fixed))

    def _depth(self, budgets: Mapping[Tier, int]) -> int:
        """Of the device's ring. A disk feeds a GPU unless the tiers hold a pass's weights beside a deep one."""
        if self.slow_disk or Tier.VRAM not in budgets or self.one_memory or not self.staged:
            return SHALLOW if self.slow_disk else DEEP
        needed = [block for block in self.blocks if block.running and block.uses and block.need is not Need.ROWS]
        least, room = self._rings_for(needed), budgets[Tier.VRAM]
        beside = sum(good_rings(needed, least, room, room, DEEP)) + least.ordered + sum(self.fixed.values())
        return SHALLOW if _bytes(needed) + beside > sum(budgets.values()) else DEEP

    def least_on_device(self) -> int:
        return self._unavoidable + min(_bytes(held) + self._cost(flowing) for held, flowing in self._choices)

    def least_in_ram(self, budgets: Mapping[Tier, int]) -> int:
        """The smallest budget for the RAM beside GPUs with these budgets."""
        held = (self._fill_device(budgets[Tier.VRAM], depth)[0] for depth in (SHALLOW, DEEP))
        return max(sum(self._least_staging(resident, self._fill_second(resident, budgets))) for resident in held)

    @cached_property
    def _spread(self) -> dict[str, float]:
        """The blocks below any threshold of this are evenly spread, and a bigger budget only adds to them.

        Each size of block has a sequence of its own, so that the bytes are spread evenly and not just the blocks.
        """
        counts: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
        return {block.name: (next(counts[block.nbytes.bit_length()]) * GOLDEN) % 1 for block in self.blocks}

    @cached_property
    def _free(self) -> Blocks:
        return [block for block in self.blocks if not block.keep]

    @cached_property
    def _unavoidable(self) -> int:
        staging = SMALLEST_STAGING if self.one_memory else 0
        return sum(self.fixed.values()) + _bytes(self.blocks) - _bytes(self._free) + staging

    @cached_property
    def _choices(self) -> list[tuple[Blocks, Blocks]]:
        """What is sure to be held, and what may flow: from holding all, through all that every pass needs, to none."""
        return [
            self._choice(lambda block: not block.stream),
            self._choice(lambda block: not block.stream and block.need is Need.ORDERED),
            self._choice(lambda block: False),
        ]

    def _choice(self, held: Callable[[BlockSize], bool]) -> tuple[Blocks, Blocks]:
        return [block for block in self._free if held(block)], [block for block in self._free if not held(block)]

    def _rings_for(self, flowing: Blocks) -> Rings:
        least = least_rings(flowing)
        return Rings(max(least.ordered, self.together) if least.ordered else 0, least.routed)

    def _scratch(self, flowing: Blocks) -> int:
        """An expert may be made while another block is in use, so there is room for one of each."""
        return sum(
            max(
                max((block.scratch for block in flowing if block.need is need), default=0),
                max((block.dequantized for block in self.blocks if block.need is need), default=0),
            )
            for need in (Need.ORDERED, Need.ROUTED)
        )

    def _cost(self, flowing: Blocks) -> int:
        return sum(self._rings_for(flowing)) * (1 + self.one_memory) + self._scratch(flowing)

    def _fill_device(self, budget: int, depth: int) -> tuple[set[str], Rings, int]:
        """The resident weights, the rings, and the size of the scratch space."""
        room, copies = budget - self._unavoidable, 1 + self.one_memory
        running = self._choice(lambda block: block.running and not block.stream)
        choices = [*self._choices[:2], running, *_outliers(self._free), self._choices[2]]
        first, flowing = next(
            (choice for choice in choices if _bytes(choice[0]) + self._cost(choice[1]) <= room), choices[-1]
        )
        scratch = self._scratch(flowing)
        most = (room - _bytes(first) - scratch) // copies
        rings = good_rings(flowing, self._rings_for(flowing), room, most, depth)
        names = {block.name for block in first}
        ranked = sorted(
            (block for block in self._free if not block.stream),
            key=lambda block: (block.name not in names, _claim(block), *_worth(block), self._spread[block.name]),
        )
        resident = _take(ranked, room - sum(rings) * copies - scratch)
        return resident | _names(block for block in self.blocks if block.keep), rings, scratch

    def _absent(self, resident: set[str]) -> Blocks:
        """What may have to be brought in this turn. Once an expert is, any other can lose its place to it."""
        streamed = _without(self.blocks, resident)
        if not any(block.need is Need.ROUTED for block in streamed):
            return streamed
        routed = [block for block in self._free if block.need is Need.ROUTED]
        return [block for block in streamed if block.need is not Need.ROUTED] + routed

    def _wanted_below(self, resident: set[str]) -> Blocks:
        """What the tiers below a GPU should hold, the most wanted first.

        Where components take turns, that includes what is on the device now, so that it can leave without being
        copied. The choice then does not depend on whose turn it is. The same goes for experts.
        """
        return sorted(
            self._free if takes_turns(self.blocks) else self._absent(resident),
            key=lambda block: (
                block.need is Need.ROUTED and block.weights[0].name in resident,
                *_worth(block),
                -self._spread[block.name],
            ),
        )

    def _fill_second(self, resident: set[str], budgets: Mapping[Tier, int]) -> set[str]:
        return _take(self._wanted_below(resident), budgets[Tier.VRAM2]) if Tier.VRAM2 in budgets else set()

    def _least_staging(self, resident: set[str], second: set[str]) -> Rings:
        least = least_rings(_without(self._absent(resident), second))
        return Rings(max(least.ordered, SMALLEST_STAGING), least.routed) if self.staged else Rings()

    def _fill_ram(self, resident: set[str], second: set[str], room: int) -> tuple[set[str], Rings]:
        """The weights that RAM holds for a GPU, and its rings for reads."""
        wanted = _without(self._wanted_below(resident), second)
        if not self.staged:
            rings = Rings()
        elif _bytes(wanted) + SMALLEST_STAGING <= room:  # The ring is only for loading.
            rings = Rings(min(room - _bytes(wanted), SMALLEST_GOOD_RING), 0)
        else:
            rings = good_rings(wanted, self._least_staging(resident, second), room, room, STAGING)
        return _take(wanted, room - sum(rings)), rings


def _require(option: str, budget: int, least: int) -> None:
    if budget < least:
        raise BudgetError(
            f"The {option} budget is too small for this model. The smallest that works is {least} bytes "
            f"({format_size(least)}), which {option}='min' asks for.",
            option,
            least,
        )


def _bytes(blocks: Blocks) -> int:
    return sum(block.nbytes for block in blocks)


def _names(blocks: Iterable[BlockSize]) -> set[str]:
    return {weight.name for block in blocks for weight in block.weights}


def _claim(block: BlockSize) -> int:
    """The components that are running get the memory. What they leave stays with whoever has it."""
    return 0 if block.running else 1 if block.held else 2


def _worth(block: BlockSize) -> tuple[bool, float, bool]:
    """Blocks that are used more come first; then those that would have to be written to be let go."""
    return block.need is Need.ROWS, -block.uses, all(weight.in_file for weight in block.weights)


def _take(ranked: Iterable[BlockSize], room: int) -> set[str]:
    taken = set()
    for block in ranked:
        if block.need is Need.ROUTED and block.nbytes > room:
            continue
        for weight in block.weights:
            if weight.nbytes <= room:
                taken.add(weight.name)
                room -= weight.nbytes
    return taken


def _without(blocks: Blocks, names: set[str]) -> list[BlockSize]:
    rest = ((block, [weight for weight in block.weights if weight.name not in names]) for block in blocks)
    return [block if len(left) == len(block.weights) else replace(block, weights=left) for block, left in rest if left]


def _outliers(blocks: Blocks) -> Iterator[tuple[Blocks, Blocks]]:
    """Huge blocks to hold, and the blocks that the rings must then fit; and then the same for ever fewer of them.

    A ring that is big enough for one huge block, such as a head, costs as much as holding the block.
    """
    bound = 2 * typical_size(blocks)
    used = [block for block in blocks if block.need is Need.ORDERED and block.uses and not block.stream]
    while bound and (huge := {block.name for block in used if block.in_ring > bound}):
        held = [block for block in blocks if block.name in huge and block.running]
        yield held, [block for block in blocks if block.name not in huge]
        bound *= 2
