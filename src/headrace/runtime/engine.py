"""Ties the parts together for one `offload` call: notices what has changed, and has a new plan made and applied."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from headrace.backends import Backend, backend_for
from headrace.errors import BudgetError, HeadraceError
from headrace.planning.plan import Tier
from headrace.planning.rings import block_limit
from headrace.runtime import linear_calls, stats
from headrace.runtime.experts import deltas
from headrace.runtime.experts.tables import Table
from headrace.runtime.gate import Gate, gate_of
from headrace.runtime.memory.store import Store
from headrace.runtime.model.inventory import SMALLEST_WEIGHT, Inventory, find_tensors, refuse_unusable
from headrace.runtime.model.selection import Roots, Selection, named_modules, within
from headrace.runtime.model.weights import Weight
from headrace.runtime.operators import give_shortcuts
from headrace.runtime.options import Options
from headrace.runtime.policy.governor import Governor
from headrace.runtime.policy.usage import Usage
from headrace.runtime.recovery import shedding, shortage
from headrace.runtime.survey import Proposal, device_of, survey
from headrace.tensors.spill import Spill
from headrace.tensors.storage import LazyStorage, State
from headrace.torch_private import CALL, in_transform, never_compiled, outside_inference_mode, transparent_to_compiler
from headrace.transfer.ledger import Ledger

log = logging.getLogger("headrace")

ANCHOR = "_headrace"


class Engine:
    """Modules keep their gates alive, and gates the engine. Nothing points back, so deleting the model frees it."""

    def __init__(self, roots: Roots, options: Options) -> None:
        self.options = options
        self.ledger, self.spill = Ledger(), Spill(options.spill_dir)
        self.record = stats.Record(self.ledger, self.spill)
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
        self._tables: dict[LazyStorage, Table] = {}
        self._unfilled: list[LazyStorage] = []
        self._usage = Usage()
        self._limit = 0

    def _govern(self, device: torch.device) -> Governor:
        store = self._store_on(backend_for(device, self.options.pin_memory))
        return Governor(store, self.options, partial(setattr, self.record, "plan"))

    def _store_on(self, backend: Backend) -> Store:
        """A model that has been moved to the offload device, or off the GPUs, does without that tier."""
        second = self.options.offload_device
        if second is None or second == backend.device or second.type != backend.device.type:
            return Store(backend, None, self.ledger, self.options)
        return Store(backend, backend_for(second, pin=False), self.ledger, self.options)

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
        with self.store.lock, outside_inference_mode(), torch.no_grad():
            yield

    def finish_loading(self) -> None:
        with self.working():
            self.store.tiers.finish_loading()

    # Planning

    def propose(self, values: Mapping[int, torch.Tensor] | None = None) -> Proposal:
        """`values` is given, even if empty, when the model first arrives."""
        roots, arriving, device = self.roots, values is not None, self.store.backend.device
        found = find_tensors(roots, values or {}, self.selection.dtypes if arriving else {})
        if arriving:
            refuse_unusable(found, device)
        found = [tensor for tensor in found if arriving or not (tensor.is_activation or tensor.value.is_meta)]
        moved_to = device if arriving else device_of(found, device)
        governor = self.governor if moved_to == device else self._govern(moved_to)
        self.store.experts.cache.tell_rates()
        self.store.interrupt()
        self.store.tiers.evict()  # An edited table is a table again once it is in a file.

        def attempt(leave_plain: bool) -> Proposal:
            inventory = Inventory(
                found,
                self.selection,
                moved_to,
                self.spill,
                arriving=arriving,
                leave_plain=leave_plain,
                fused=self.options.fused,
                is_foreign=lambda storage: not arriving and self._is_foreign(storage),
            )
            return survey(roots, found, inventory, governor, self.selection, self._tables, self._usage.routed)

        # What is added later, such as an adapter, stays an ordinary tensor for as long as that costs little.
        added = sum(tensor.nbytes for tensor in found if tensor.nbytes >= SMALLEST_WEIGHT and not tensor.is_lazy)
        top = governor.budgets.top
        if added and not arriving and governor.budgets.asked[top].word != "min":
            with suppress(BudgetError):
                if added <= (proposal := attempt(leave_plain=True)).plan.budgets[top] // 4:
                    return proposal
        return attempt(leave_plain=False)

    def _is_foreign(self, storage: LazyStorage) -> bool:
        return storage.owner() not in (self.store, None)

    def carry_out(self, proposal: Proposal) -> None:
        governor, store = proposal.governor, proposal.governor.store
        store.invalidate("a plan is being applied")  # So that after an interruption the next call starts over.
        if governor is not self.governor:
            self.store.adopt([])
            self.store.tiers.drop_rings()
            self.governor.leave()
            store.lock, store.threads = self.store.lock, self.threads
            self.governor, self.store = governor, store
        self.ledger.offload_device = governor.budgets.devices.get(Tier.VRAM2)
        governor.budgets.join()
        self._ask_neighbours()
        proposal.inventory.commit()
        store.adopt(proposal.blocks)
        for table in proposal.tables.values():
            table.install()
        for weight in store.weights:
            weight.storage.spill = self.spill
        give_shortcuts(self.roots.values(), store.weights)
        self._tables = {table.storage: table for table in proposal.tables.values()}
        self._unfilled, self._limit = proposal.inventory.unfilled, self._block_limit(proposal.room)
        self._place_gates(proposal)
        self._usage.restart()
        governor.apply(proposal.plan, proposal.room)
        store.stale = False
        all_engines().add(self)

    def _place_gates(self, proposal: Proposal) -> None:
        roots = self.roots
        self._roots = {name: weakref.ref(root) for name, root in roots.items()}
        modules = within(list(roots.values()))
        linear_calls.remove(modules)
        old = {gate for gate in self._gates if not gate.falls_back}
        gates = {Gate.install(self, gated, gated.module in roots.values()) for gated in proposal.gated_modules}
        self._gates.update(gates)
        for gate in old - gates:
            gate.remove()
            self._gates.discard(gate)
        if not any(gated.has_compiled_code for gated in proposal.gated_modules):
            linear_calls.install(modules)
        for gate in self._gates:
            gate.watch()

    def _block_limit(self, room: Mapping[Tier, int]) -> int:
        return block_limit(self.governor.budgets.weights, room, self.governor.has_slow_disk)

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
            or any(storage.source is None for storage in self._unfilled)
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
        others = [engine for engine in all_engines() if engine is not self and not engine.closed]
        return [other for other in others if budgets.shares_with(other.governor.budgets)]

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

    @property
    def is_watchful(self) -> bool:
        return self.governor.is_watchful

    @transparent_to_compiler
    def run_pass(self, gate: Gate, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An inner module takes no turn: the model's own threads may be calling it."""
        thread = threading.get_ident()
        with self.turn if gate.is_root else nullcontext():
            try:
                self.threads.add(thread)
                began = time.perf_counter()
                self._begin_pass(gate, args, kwargs)
                try:
                    result = gate.run(args, kwargs)
                except (RuntimeError, MemoryError) as error:
                    self._give_up(error)
                    raise
                self._end_pass(gate, began)
                return result
            finally:
                self.threads.discard(thread)
                deltas.end_pass()

    @never_compiled
    def _begin_pass(self, gate: Gate, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise HeadraceError("A trace or an export needs all the weights at once. Call the handle's remove() first.")
        if self.store.backend.is_capturing():
            return self._hold_for_graph(gate)
        if len(self.threads) > 1 or self.closed or in_transform():
            return
        with self.store.lock:
            self.store.begin_pass()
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
            self.store.experts.cache.begin_pass()
            self.governor.activations.start()

    def _hold_for_graph(self, gate: Gate) -> None:
        """A graph replays addresses, so the weights that it may have seen stay there for as long as the model lives."""
        weights = [weight for weight in self.store.weights if weight.component == gate.component]
        if self._has_changed(gate) or not all(map(self._can_be_captured, weights)):
            raise HeadraceError(
                "A CUDA graph needs all the weights on the device, at fixed addresses. Raise the vram budget and call "
                "the model once before capturing, or compile its blocks with torch.compile."
            )
        for weight in weights:
            weight.storage.pin()

    def _can_be_captured(self, weight: Weight) -> bool:
        """Picking rows of a table takes the host, and dequantized values take scratch memory that may be moved."""
        return weight.storage.state is State.RESIDENT and not (weight.dequantizes or weight.storage.table)

    @never_compiled
    def _end_pass(self, gate: Gate, began: float) -> None:
        with self.store.lock:
            self.governor.end_pass()
        stats.end_pass(self.ledger, self.store.backend, gate.component, began)

    # Running out of memory

    def _may_shed(self) -> list[Governor]:
        device = self.store.backend.device
        idle = (other for other in self.neighbours() if not other.threads and other.store.backend.device == device)
        return [engine.governor for engine in (self, *idle)]

    @never_compiled
    def _give_up(self, error: Exception) -> None:
        shedding.give_up(self._may_shed(), error)

    def make_room(self, error: Exception, module: nn.Module) -> bool:
        """After an allocation failed inside `module`. True if it is worth calling that again."""
        if any(shedding.shed(governor, shortage.bytes_wanted(error)) for governor in self._may_shed()):
            return True
        culprit = shortage.small_culprit(error, set(module.modules())) if self.store.backend.has_vram else None
        if culprit is not None:
            self._let_fall_back(culprit)
        return culprit is not None

    def _let_fall_back(self, module: nn.Module) -> None:
        """Give a module without weights a gate, through which it computes on the CPU when it must."""
        name = next(name for name, other in named_modules(self.roots) if other is module)
        log.warning("%r does not fit on %s, so it computes on the CPU.", name, self.store.backend.device)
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
                linear_calls.remove(root.modules())
                self._roots.pop(name, None)
        for gate in [gate for gate in self._gates if gate.component in names]:
            gate.remove()
            self._gates.discard(gate)
        self.store.abandon(names)
        self.store.invalidate("components have left")
        self.closed = not self.roots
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
