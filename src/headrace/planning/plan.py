"""What the planner is told, and what it answers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import NamedTuple

from headrace.planning.sizes import format_size


class Tier(StrEnum):
    VRAM = "vram"
    VRAM2 = "vram2"
    """A second GPU, which only holds weights."""
    RAM = "ram"
    DISK = "disk"

    @property
    def option(self) -> str:
        return "vram" if self is Tier.VRAM2 else self.value


class Need(Enum):
    """How a pass comes to need a block."""

    ORDERED = auto()
    """Whole, at a place that can be foreseen."""
    ROUTED = auto()
    """Whole, if a router picks it: an expert."""
    ROWS = auto()
    """A few of its rows: an embedding."""


class Rings(NamedTuple):
    """A tier's two rings: one for prefetching, and one for experts, so that neither waits behind the other."""

    ordered: int = 0
    routed: int = 0


@dataclass(frozen=True)
class WeightSize:
    name: str
    nbytes: int
    """What it takes where it is held."""
    stored: int
    """What is read for it from disk."""
    in_ring: int
    """What it takes in a ring, with alignment."""
    scratch: int = 0
    """What a cast or rearrangement takes on the device, each time that it comes from disk."""
    in_file: bool = True
    dequantized: int = 0
    """What a packed weight takes on the device at every use, unless its products are fused."""


@dataclass(frozen=True)
class BlockSize:
    name: str
    weights: Sequence[WeightSize]
    component: str = ""
    uses: float = 1.0
    """How often a pass of its component needs it."""
    keep: bool = False
    stream: bool = False
    running: bool = True
    """Whether its component has its turn."""
    held: bool = False
    """Whether it is on the device now."""
    need: Need = Need.ORDERED

    @cached_property
    def nbytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights)

    @cached_property
    def in_ring(self) -> int:
        return sum(weight.in_ring for weight in self.weights)

    @cached_property
    def scratch(self) -> int:
        return sum(weight.scratch + weight.dequantized for weight in self.weights)

    @cached_property
    def dequantized(self) -> int:
        return sum(weight.dequantized for weight in self.weights)


def takes_turns(blocks: Iterable[BlockSize]) -> set[str]:
    """The components that take turns in the device's memory. None, if only one has blocks that may leave it."""
    components = {block.component for block in blocks if not block.keep}
    return components if len(components) > 1 else set()


@dataclass(frozen=True)
class Plan:
    """Where each weight lives. It prints as a table."""

    device: str
    blocks: Sequence[BlockSize]
    tiers: Mapping[str, Tier]
    """The fastest tier that holds each weight, by name."""
    below: Mapping[str, Tier]
    """The weights that RAM or a second GPU holds for the device. Some may be on the device as well."""
    budgets: Mapping[Tier, int]
    rings: Mapping[Tier, Rings]
    scratch: int
    fixed: Mapping[str, int]
    """By component, the bytes of small tensors and buffers, which always stay on the device."""

    @property
    def device_tier(self) -> Tier:
        return Tier.VRAM if Tier.VRAM in self.budgets else Tier.RAM

    @property
    def all_tiers(self) -> list[Tier]:
        return [tier for tier in Tier if tier is not Tier.VRAM2 or tier in self.budgets]

    def bytes_by_tier(self, component: str | None = None) -> dict[Tier, int]:
        totals = dict.fromkeys(self.all_tiers, 0)
        totals[self.device_tier] = sum(nbytes for name, nbytes in self.fixed.items() if component in (None, name))
        for block in self.blocks:
            if component in (None, block.component):
                for weight in block.weights:
                    totals[self.tiers[weight.name]] += weight.nbytes
        return totals

    def bytes_in_use(self, tier: Tier) -> int:
        """All that the plan holds in a tier, rings included."""
        if tier == self.device_tier:
            return self.bytes_by_tier()[tier] + self._buffers(tier)
        weights = (weight for block in self.blocks for weight in block.weights)
        return sum(weight.nbytes for weight in weights if self.below.get(weight.name) is tier) + self._buffers(tier)

    def _buffers(self, tier: Tier) -> int:
        return sum(self.rings.get(tier, ())) + (self.scratch if tier == self.device_tier else 0)

    @property
    def disk_bytes_per_pass(self) -> int:
        """For the components whose turn it is. Experts count by how often they have been picked."""
        return round(sum(share * weight.stored for share, weight in self._needed(Tier.DISK)))

    @property
    def bus_bytes_per_pass(self) -> int:
        if self.device_tier is Tier.RAM:
            return 0
        held = self._needed(Tier.VRAM2) + self._needed(Tier.RAM)
        return self.disk_bytes_per_pass + round(sum(share * weight.nbytes for share, weight in held))

    @property
    def bytes_used_per_pass(self) -> int:
        """From whichever tier."""
        return round(sum(share * weight.nbytes for tier in self.all_tiers for share, weight in self._needed(tier)))

    def _needed(self, tier: Tier) -> list[tuple[float, WeightSize]]:
        return [
            (min(block.uses, 1) if block.need is Need.ROUTED else bool(block.uses), weight)
            for block in self.blocks
            if block.running and block.need is not Need.ROWS
            for weight in block.weights
            if self.tiers[weight.name] is tier
        ]

    def __str__(self) -> str:
        tiers = [tier for tier in self.all_tiers if tier in (*self.rings, *self.budgets, Tier.DISK)]
        rings = {tier: self._buffers(tier) for tier in self.rings}
        lines = [(name or "weights", self.bytes_by_tier(name)) for name in self.fixed]
        rows = [[f"on {self.device}", *(tier.value for tier in tiers)]]
        for name, sizes in (*lines, ("rings", rings), ("budget", self.budgets)):
            rows.append([name, *(format_size(sizes[tier]) if tier in sizes else "" for tier in tiers)])
        width = max(len(row[0]) for row in rows)
        table = [(row[0].ljust(width) + "".join(cell.rjust(11) for cell in row[1:])).rstrip() for row in rows]
        bus = f" and copies {format_size(self.bus_bytes_per_pass)}" if self.device_tier is Tier.VRAM else ""
        return "\n".join([*table, f"A pass reads {format_size(self.disk_bytes_per_pass)}{bus}."])

    __repr__ = __str__
