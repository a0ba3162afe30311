"""Turns the `ram` and `vram` options into bytes, from the memory that is free now."""

import weakref
from collections.abc import Mapping

import torch

from headrace.backends import Backend, commit, host
from headrace.planning.plan import Tier
from headrace.planning.sizes import Size
from headrace.runtime.options import Options
from headrace.tensors.layout import CPU
from headrace.transfer.ledger import Gauge, Ledger

MOST_RAM_HEADROOM, AMPLE_RAM_HEADROOM = 4 << 30, 1 << 30
"""It is a tenth of RAM. But where other programs have most of that, the second figure or a sixth of the rest does."""
WDDM_HEADROOM = 700 << 20
"""The desktop's share of VRAM varies, and Windows answers a shortage by paging in silence. At most an eighth."""

_all: "weakref.WeakSet[Budgets]" = weakref.WeakSet()


class Budgets:
    """Engines whose budget for a device is "auto" share what is free on it, in proportion to their weights.

    Before that, the ranks of a job on one host divide its RAM equally.
    """

    def __init__(self, options: Options, backend: Backend, second: Backend | None, ledger: Ledger) -> None:
        self._backend, self._second, self._ledger = backend, second, ledger
        self.top = Tier.VRAM if backend.has_vram else Tier.RAM
        self.devices = {self.top: backend.device}
        """Of each tier that has a budget, from the fastest down."""
        if second:
            self.devices[Tier.VRAM2] = second.device
        if not backend.shares_ram:
            self.devices[Tier.RAM] = CPU
        self.weights = 0
        """The bytes of all the engine's weights."""
        self.activations = 0, True
        """The bytes that a pass needs on the device besides, and whether that may be too little."""
        self.resting = False
        """Whether the engine has released its memory, and so claims no share."""
        self.configure(options)

    def configure(self, options: Options) -> None:
        self._headroom = options.headroom
        self.asked: dict[Tier, Size] = {tier: getattr(options, tier) for tier in self.devices}
        if self._backend.device == options.offload_device:  # The model has been moved there.
            self.asked[self.top] = options.vram2
        self.names = {tier: tier.option for tier in self.asked}
        """The option that each budget comes from."""
        if self._backend.shares_ram:
            total = self._backend.memory()[1]
            sizes = {"vram": options.vram, "ram": options.ram}
            name = min(
                sizes, key=lambda name: {"min": -1, "auto": 2 * total}.get(sizes[name].word, sizes[name].of(total))
            )
            self.asked, self.names = {self.top: sizes[name]}, {self.top: name}

    def join(self) -> None:
        _all.add(self)

    def leave(self) -> None:
        _all.discard(self)

    def tier_on(self, device: torch.device) -> Tier | None:
        return next((tier for tier, own in self.devices.items() if own == device), None)

    def shares_with(self, other: "Budgets") -> bool:
        return any(map(other.tier_on, self.devices.values()))

    def gauge(self, tier: Tier) -> Gauge:
        return getattr(self._ledger, tier)

    def memory(self, tier: Tier) -> tuple[int, int]:
        backend = self._backend if tier is self.top else self._second if tier is Tier.VRAM2 else None
        return backend.memory() if backend else host.memory()

    def ceiling(self, tier: Tier) -> int | None:
        """The budget that the user gave as a size."""
        asked = self.asked[tier]
        return None if asked.word else asked.of(self.memory(tier)[1] if asked.share else 0)

    def room(self, uncounted: Mapping[Tier, int]) -> dict[Tier, int]:
        """What each tier may hold now. `uncounted` is memory that weights take already, outside the ledger."""
        room = {tier: max(self._room(tier, uncounted.get(tier, 0)), 0) for tier in self.asked}
        if (spare := commit.spare()) is not None:  # All the tiers draw on it, and the fastest has the first claim.
            pool = spare + sum(self.gauge(tier).held + uncounted.get(tier, 0) for tier in room)
            left = max(pool - pool // 10 - self.activations[0], 0)
            for tier in room:
                room[tier] = min(room[tier], left)
                left -= min(room[tier], self.weights)
        return room

    def free_and_headroom(self) -> tuple[int, int]:
        """Of the device: what is free now, and how much is meant to be."""
        free, total = self.memory(self.top)
        pool = free + sum(budgets.gauge(tier).held for budgets, tier in self._sharing(self.top).items())
        return free, self._headroom_of(self.top, total, pool)

    def _sharing(self, tier: Tier) -> dict["Budgets", Tier]:
        """These budgets and the others that divide this tier's memory with them, each with its own name for it."""
        if self.asked[tier].word != "auto":
            return {self: tier}
        tiers = {other: other.tier_on(self.devices[tier]) for other in _all if not other.resting}
        return {other: its for other, its in tiers.items() if its and other.asked[its].word == "auto"} | {self: tier}

    def _room(self, tier: Tier, uncounted: int) -> int:
        asked = self.asked[tier]
        if asked.word == "min":
            return 0
        free, total = self.memory(tier)
        sharing = self._sharing(tier)
        held = uncounted + sum(budgets.gauge(its).held for budgets, its in sharing.items())
        headroom = self._headroom_of(tier, total, free + held)
        pool = free + held - headroom
        if not asked.word:
            return min(asked.of(total), pool - self._reserve(tier, pool // 20, headroom))
        if tier is Tier.RAM and (ranks := host.local_ranks()) > 1:
            pool = min(pool, (pool + host.held_by_other_ranks(held)) // ranks)
        pool -= self._reserve(tier, pool // 3, headroom)
        return pool * max(self.weights, 1) // max(sum(budgets.weights for budgets in sharing), 1)

    def _headroom_of(self, tier: Tier, total: int, pool: int) -> int:
        is_ram = tier is Tier.RAM or (tier is self.top and self._backend.shares_ram)
        if not self._headroom.word:
            return self._headroom.of(total)
        for_desktop = min(WDDM_HEADROOM, total // 8) if not is_ram and host.has_wddm() else 0
        if self.asked[tier].word != "auto":  # A size is taken at its word, short of where the system would page.
            return pool // 20 if is_ram and tier is self.top else for_desktop
        if is_ram:
            return min(total // 10, MOST_RAM_HEADROOM, max(pool // 6, AMPLE_RAM_HEADROOM))
        return max(total // 25, for_desktop)

    def _reserve(self, tier: Tier, guess: int, headroom: int) -> int:
        """For activations. The CPU needs no guess, since there weights give way during a pass (`lookout.py`)."""
        if tier is not self.top:
            return 0
        nbytes, unsure = self.activations
        if tier is Tier.RAM:
            return max(nbytes - headroom // 4, 0)
        return max(nbytes, guess if unsure else 0)
