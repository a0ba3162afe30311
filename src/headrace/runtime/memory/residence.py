"""Holds each weight where the plan wants it.

A weight that is on the device without being resident is a visitor. It is put away when the next block arrives, unless
some tensor still points into it. So nothing has to be given back, and a call that fails leaves nothing to repair.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

import torch

from headrace import torch_private
from headrace.backends import Backend
from headrace.planning.plan import Plan, Rings, Tier
from headrace.runtime.memory.filling import fetch
from headrace.runtime.memory.weights import Weight
from headrace.runtime.model.blocks import Block
from headrace.tensors.layout import CPU, PAGE
from headrace.tensors.source import Stored
from headrace.transfer import gds
from headrace.transfer.cargo import Route
from headrace.transfer.ledger import Ledger
from headrace.transfer.ring import Ring
from headrace.transfer.streamer import Streamer


class Residence:
    """Not thread-safe: the store holds a lock."""

    def __init__(self, backend: Backend, second: Backend | None, ledger: Ledger, reader: str) -> None:
        self.backend, self.second, self.ledger, self._reader = backend, second, ledger, reader
        if second:
            second.has_stamps = False  # Its clock cannot be compared with the device's.
        self.blocks: list[Block] = []
        self.visitors: dict[Weight, None] = {}
        self.scratch: Ring | None = None
        self._budgets: dict[torch.device, int] = {}
        self._staging = 0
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
        if self.staged:
            return
        sources = (weight.cell.source for weight in weights)
        gds.register({file for source in sources if source for file in source.files()}, self.backend.device)

    def apply(self, plan: Plan, at_once: Callable[[Block], bool]) -> None:
        """Let go first and take afterwards, so that budgets hold on the way.

        A block for which `at_once` is false becomes resident when it first passes through the ring.
        """
        weights, devices = self.weights, {Tier.RAM: CPU, plan.device_tier: self.backend.device}
        if self.second:
            devices[Tier.VRAM2] = self.second.device
        for weight in weights:
            weight.on_device = plan.tiers.get(weight.name) is plan.device_tier
            weight.below = devices[plan.below[weight.name]] if weight.name in plan.below else None
        self._budgets = {CPU: 0} | {devices[tier]: size for tier, size in plan.budgets.items()}
        now = [each for block in self.blocks if at_once(block) for each in block.weights if each.on_device]
        now += {each for each in weights if each.on_device and _is_misplaced(each)} - {*now}
        wanted = [weight for weight in now if not weight.cell.resident]
        wanted_below = [weight for weight in weights if self._is_wanted_below(weight)]

        staging, landing = plan.rings[Tier.RAM], plan.rings.get(Tier.VRAM, Rings())
        self._staging = staging.ordered
        if self.backend.has_vram and plan.below.keys() | {each.name for each in now} >= plan.tiers.keys():
            staging = Rings()  # No pass will read from disk.
        sizes = list(zip((self.ordered, self.routed), zip(staging, landing, strict=True), strict=True))
        for streamer, wanted_sizes in sizes:
            if streamer.sizes != wanted_sizes or streamer.overflowed:
                streamer.close()
            elif wanted or wanted_below or any(map(_is_misplaced, weights)):
                streamer.cancel()
        if self.scratch and self.scratch.nbytes != plan.scratch:
            self.scratch = None

        self.put_away(weights)
        self._fill(wanted, wanted_below)
        for streamer, wanted_sizes in sizes:
            if streamer.sizes != wanted_sizes or not any(wanted_sizes):
                streamer.open(*wanted_sizes)
        if plan.scratch and not self.scratch:
            self.scratch = Ring(self.ledger.on_device(self.backend, plan.scratch))

    def bring_all(self) -> None:
        """Make every weight resident, whatever the plan says. Experts leave the cache and come in whole tables."""
        self.drop_rings()
        for weight in self.weights:
            weight.on_device, weight.below = bool(weight.slots), None
        self.put_away(self.weights)
        self._fill([weight for weight in self.weights if weight.on_device and not weight.cell.resident], [])

    def bring_unplanned(self, visitor: Weight) -> None:
        """Bring a weight that no ring was planned for, departing from the plan as far as the budget requires."""
        cell = visitor.cell
        self.tidy()
        self.ordered.cancel()
        if not self.has_room(cell.device, cell.nbytes + PAGE):
            self.drop_rings()
        for weight in sorted(self.weights, key=lambda weight: (weight.cell.source is None, weight.uses)):
            if weight.cell.resident and not weight.keep and not self.has_room(cell.device, cell.nbytes + PAGE):
                weight.on_device = False
                self.put_away([weight])
        self.visitors[visitor] = None
        for _, data in fetch([cell], self.backend, self.ledger, self._read_into, on_host=False):
            cell.hold(data)

    def drop_rings(self) -> None:
        self.ordered.close()
        self.routed.close()
        self.scratch = None

    def _fill(self, wanted: list[Weight], wanted_below: list[Weight]) -> None:
        absent = {weight.cell: weight for weight in wanted if weight.cell.data is None}
        for cell, data in fetch(list(absent), self.backend, self.ledger, self._read_into, on_host=False):
            cell.hold(data)
            cell.resident = True
            self._settle(absent[cell])
        for backend in filter(None, (self.second, self.backend)):
            device = backend.device if backend is self.second else CPU
            cells = [each.cell for each in wanted_below if each.below == device and self._is_wanted_below(each)]
            for cell, data in fetch(cells, backend, self.ledger, self._read_into, on_host=device == CPU):
                cell.host = data

    def _is_wanted_below(self, weight: Weight) -> bool:
        return weight.below is not None and (_is_misplaced(weight) or not self.ledger.counts(weight.cell.host))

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

    def put_away(self, weights: Iterable[Weight]) -> None:
        """Bring these weights into line with where they are wanted, reading nothing."""
        self.visitors = dict.fromkeys(sorted([*self.visitors, *weights], key=lambda weight: weight.on_device))
        self.tidy()

    def tidy(self) -> None:
        for weight in list(self.visitors):
            if self._settle(weight):
                del self.visitors[weight]

    def _settle(self, weight: Weight) -> bool:
        """False if the weight is still in use."""
        cell, block = weight.cell, self.blocks[weight.block]
        if cell.data is not None and not (weight.on_device and cell.resident):
            weight.forget_views()
            if torch_private.is_shared(cell.data):
                return False
            cell.verify()
            if not weight.on_device:
                self._keep_elsewhere(weight, cell.data)
                block.streams = True
                cell.let_go()
            elif cell.borrowed:
                cell.hold(self.ledger.on_device(self.backend, cell.nbytes, cell.skew).copy_(cell.data))
                cell.resident = True
            else:
                self.ledger.count(cell.data)
                cell.resident = True
        if cell.host is not None and _is_misplaced(weight) and (cell.resident or not weight.on_device):
            moved = self._copy_below(weight, cell.host)
            if moved is None and not cell.resident:
                cell.save()
            cell.host, block.cargo = moved, None
        return True

    def _keep_elsewhere(self, weight: Weight, data: torch.Tensor) -> None:
        """The tier below takes the bytes if the plan has them there. Only edited ones are ever written to a file."""
        cell = weight.cell
        if cell.host is None and (weight.below or cell.source is None):
            self.blocks[weight.block].cargo = None
            cell.host = self._copy_below(weight, data)
            if cell.host is None:
                cell.save()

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
    return weight.cell.host is not None and weight.cell.host.device != weight.below
