"""Ties the parts together for one `offload` call: notices what has changed, and has a new plan made and applied."""

import logging
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from headrace.backends import Backend, backend_for
from headrace.errors import BudgetError, HeadraceError
from headrace.planning.plan import Plan, Tier
from headrace.planning.rings import block_limit
from headrace.runtime.experts.tables import Table
from headrace.runtime.gate import Gate, gate_of
from headrace.runtime.memory.store import Store
from headrace.runtime.model.inventory import SMALLEST_WEIGHT, Inventory, find_tensors, refuse_unusable
from headrace.runtime.model.selection import Roots, Selection
from headrace.runtime.options import Options
from headrace.runtime.policy.governor import Governor
from headrace.runtime.policy.usage import Usage
from headrace.runtime.survey import Proposal, device_of, survey
from headrace.tensors.cell import Cell
from headrace.tensors.spill import Spill
from headrace.torch_private import CALL, in_transform, never_compiled
from headrace.transfer.ledger import Ledger

log = logging.getLogger("headrace")

ANCHOR = "_headrace"


@dataclass
class Record:
    """What a handle can still tell after the model is gone."""

    ledger: Ledger
    spill: Spill
    plan: Plan = None  # type: ignore[assignment]


class Engine:
    """Modules keep their gates alive, and gates the engine. Nothing points back, so deleting the model frees it."""

    def __init__(self, roots: Roots, options: Options) -> None:
        self.options = options
        self.ledger, self.spill = Ledger(), Spill(options.spill_dir)
        self.record = Record(self.ledger, self.spill)
        self.selection = Selection(roots, options)
        self.governor = self._govern(options.device)
        self.store = self.governor.store
        self.threads = self.store.threads
        self.turn = threading.RLock()
        self.handle: Any = None
        self.closed = False
        if options.blocks_to_swap and (self.store.backend.shares_ram or not self.store.backend.has_vram):
            log.warning("On %s there is one memory, so swapped blocks stream from disk.", options.device)
        self._roots = {name: weakref.ref(root) for name, root in roots.items()}
        self._gates: weakref.WeakSet[Gate] = weakref.WeakSet()
        self._tables: dict[Cell, Table] = {}
        self._unfilled: list[Cell] = []
        self._in_graphs: dict[Cell, torch.Tensor] = {}
        self._usage = Usage()
        self._limit = 0

    def _govern(self, device: torch.device) -> Governor:
        store = self._store_on(backend_for(device, self.options.pin_memory))
        return Governor(store, self.options, partial(setattr, self.record, "plan"))

    def _store_on(self, backend: Backend) -> Store:
        """A model that has been moved to the offload device, or off the GPUs, does without that tier."""
        second = self.options.offload_device
        if second is None or second == backend.device or second.type != backend.device.type:
            return Store(backend, None, self.ledger, self.options.reader)
        return Store(backend, backend_for(second, pin=False), self.ledger, self.options.reader)

    @property
    def roots(self) -> dict[str, nn.Module]:
        """Where a root is gone, as after peft's `merge_and_unload`, the topmost modules that are left stand in."""
        roots = {name: root for name, reference in self._roots.items() if (root := reference()) is not None}
        if len(roots) < len(self._roots):
            inside = {module for root in roots.values() for module in root.modules()}
            for gate in sorted(self._gates, key=lambda gate: len(gate.name)):
                if (module := gate.module()) is not None and module not in inside:
                    roots[gate.name if gate.component in roots else gate.component] = module
                    inside.update(module.modules())
        return roots

    @contextmanager
    def working(self) -> Iterator[None]:
        with self.store.lock, torch.inference_mode(False), torch.no_grad():
            yield

    # Planning

    def propose(self, values: Mapping[int, torch.Tensor] | None = None) -> Proposal:
        """`values` is given, even if empty, when the model first arrives."""
        roots, arriving, device = self.roots, values is not None, self.store.backend.device
        found = find_tensors(roots, values or {}, self.selection.dtypes if arriving else {})
        if arriving:
            refuse_unusable(found, device)
        found = [each for each in found if arriving or not (each.is_activation or each.value.is_meta)]
        moved_to = device if arriving else device_of(found, device)
        governor = self.governor if moved_to == device else self._govern(moved_to)
        self.store.experts.tell_rates()
        self.store.interrupt()
        self.store.residence.tidy()  # An edited table is a table again once it is in a file.

        def attempt(leave_plain: bool) -> Proposal:
            inventory = Inventory(
                found,
                self.selection,
                moved_to,
                self.spill,
                arriving=arriving,
                leave_plain=leave_plain,
                is_foreign=lambda cell: not arriving and self._is_foreign(cell),
            )
            return survey(roots, found, inventory, governor, self.selection, self._tables, self._usage.routed)

        # What is added later, such as an adapter, stays an ordinary tensor for as long as that costs little.
        added = sum(each.nbytes for each in found if each.nbytes >= SMALLEST_WEIGHT and not each.is_lazy)
        top = governor.budgets.top
        if added and not arriving and governor.budgets.asked[top].word != "min":
            with suppress(BudgetError):
                if added <= (proposal := attempt(leave_plain=True)).plan.budgets[top] // 4:
                    return proposal
        return attempt(leave_plain=False)

    def _is_foreign(self, cell: Cell) -> bool:
        home = getattr(cell.keeper(), "home", None)
        return home is not None and home() not in (self.store, None)

    def carry_out(self, proposal: Proposal) -> None:
        governor, store = proposal.governor, proposal.governor.store
        store.stale = True  # Until all is done, so that after an interruption the next call starts over.
        if governor is not self.governor:
            self.store.adopt([])
            self.store.residence.drop_rings()
            self.governor.leave()
            store.lock, store.threads = self.store.lock, self.threads
            self.governor, self.store = governor, store
        self.ledger.offload_device = governor.budgets.devices.get(Tier.VRAM2)
        governor.budgets.join()
        self._ask_neighbours()
        proposal.inventory.commit()
        for weight, table in proposal.tables.items():
            table.weight = weight
            table.install()
        store.adopt(proposal.blocks)
        for weight in store.weights:
            weight.cell.spill = weight.value_cell.spill = self.spill
        self._tables = {table.cell: table for table in proposal.tables.values()}
        self._unfilled, self._limit = proposal.inventory.unfilled, self._block_limit(proposal.room)
        self._place_gates(proposal)
        self._usage.restart()
        governor.apply(proposal.plan, proposal.room)
        store.stale = False
        all_engines().add(self)

    def _place_gates(self, proposal: Proposal) -> None:
        roots = self.roots
        self._roots = {name: weakref.ref(root) for name, root in roots.items()}
        old = {gate for gate in self._gates if not gate.falls_back}
        gates = {Gate.install(self, site, site.module in roots.values()) for site in proposal.sites}
        self._gates.update(gates)
        for gate in old - gates:
            gate.remove()
            self._gates.discard(gate)
        for gate in self._gates:
            gate.watch()

    def _block_limit(self, room: Mapping[Tier, int]) -> int:
        return block_limit(self.governor.budgets.weights, room, self.governor.is_lean)

    def refresh(self) -> None:
        """Look at the model afresh, and plan for what is there."""
        with self.working():
            self.carry_out(proposal := self.propose())
            if proposal.more_tables:
                self.carry_out(self.propose())

    def configure(self, options: Options) -> None:
        with self.turn, self.working():
            before, self.options = self.options, options
            self.governor.budgets.configure(options)
            try:
                self.refresh()
            except BudgetError:
                self.options = before
                self.governor.budgets.configure(before)
                raise

    def refresh_if_changed(self) -> None:
        gates = [gate_of(root) for root in self.roots.values()]
        if not self.threads and any(gate is None or self._has_changed(gate) for gate in gates):
            self.refresh()

    def _has_changed(self, gate: Gate) -> bool:
        root = self._roots[gate.component]() if gate.component in self._roots else None
        return (
            self.store.stale
            or root is None
            or gate_of(root) is None
            or gate.has_changed()
            or self.store.ring_is_clogged()
            or any(cell.source is None for cell in self._unfilled)
            or not all(table.is_current for table in self._tables.values())
        )

    def _replan(self, room: dict[Tier, int] | None) -> None:
        """Plan for the same blocks, unless the room has changed so much that they should be cut differently."""
        with self.working():
            now = room or self.governor.room()
            if self._block_limit(now) != self._limit:
                self.refresh()
            else:
                self.governor.replan(now)

    def neighbours(self) -> list["Engine"]:
        """The other engines that use some of the same memory."""
        budgets = self.governor.budgets
        others = [each for each in all_engines() if each is not self and not each.closed]
        return [each for each in others if budgets.shares_with(each.governor.budgets)]

    def _ask_neighbours(self) -> None:
        """Have other engines give up what is no longer their share, before this one takes its own."""
        for other in self.neighbours():
            if not (other.threads or other.governor.paused) and other.store.lock.acquire(blocking=False):
                try:
                    if room := other.governor.look(may_grow=False):
                        with other.working():
                            other.governor.replan(room)
                finally:
                    other.store.lock.release()

    # Passes

    @never_compiled
    def begin_pass(self, gate: Gate, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise HeadraceError("A trace or an export needs all the weights at once. Call the handle's remove() first.")
        if self.store.backend.is_capturing():
            return self._hold_for_graph(gate)
        if len(self.threads) > 1 or self.closed or in_transform():
            return
        with self.store.lock:
            outdated = gate.is_root and self._usage.begin_pass(gate.component, self.store)
            if self._has_changed(gate):
                self.refresh()
                outdated = False
            governor, room = self.governor, None
            outdated |= governor.begin_pass(gate.component, (*args, *kwargs.values()))
            if outdated or governor.is_due():
                held = governor.budgets.gauge(governor.budgets.top).held
                room = governor.look(may_grow=True)
                if outdated or room:
                    self._ask_neighbours()
                    self._replan(room)
                if room and governor.budgets.gauge(governor.budgets.top).held < held:
                    self.store.backend.empty_cache()
            self.store.experts.begin_pass()
            self.governor.activations.start()

    def _hold_for_graph(self, gate: Gate) -> None:
        """A graph replays addresses, so the weights that it may have seen stay there for as long as the model lives."""
        weights = [weight for weight in self.store.weights if weight.component == gate.component]
        if self._has_changed(gate) or not all(each.cell.resident and not each.packing for each in weights):
            raise HeadraceError(
                "A CUDA graph needs all the weights on the device, at fixed addresses. Raise the vram budget and call "
                "the model once before capturing, or compile its blocks with torch.compile."
            )
        for weight in weights:
            self._in_graphs.setdefault(weight.cell, weight.load())

    @never_compiled
    def end_pass(self) -> None:
        self.governor.end_pass()

    def let_fall_back(self, name: str, module: nn.Module) -> None:
        """Give a module without weights a gate, through which it computes on the CPU when it must."""
        gate = vars(module)[CALL] = Gate(self, module)
        gate.component = next(component for component, root in self.roots.items() if module in root.modules())
        gate.name, gate.falls_back = name, True
        self._gates.add(gate)

    # Leaving

    def hand_over(self, names: set[str]) -> bool:
        """Leave these components. Their placeholders carry on alone. True if nothing is left."""
        for name, root in self.roots.items():
            if name in names:
                vars(root).pop(ANCHOR, None)
                self._roots.pop(name, None)
        for gate in [gate for gate in self._gates if gate.component in names]:
            gate.remove()
            self._gates.discard(gate)
        self.store.abandon(names)
        self.store.stale, self.closed = True, not self.roots
        if self.closed:
            self.governor.leave()
        return self.closed

    def close(self) -> None:
        self.hand_over({*self.roots, *self._roots})


@cache
def all_engines() -> weakref.WeakSet[Engine]:
    engines: weakref.WeakSet[Engine] = weakref.WeakSet()

    def after_fork() -> None:
        for engine in engines:
            engine.turn = threading.RLock()
            engine.store.after_fork()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=after_fork)
    return engines
