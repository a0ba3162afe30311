"""The user's handle on an offloaded model."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from headrace.errors import BudgetError, HeadraceError, OptionError
from headrace.planning.plan import Plan
from headrace.planning.sizes import format_size, parse_size
from headrace.runtime.engine import Engine
from headrace.runtime.model.inventory import find_tensors, put
from headrace.runtime.model.selection import find, within
from headrace.runtime.policy.release import release
from headrace.runtime.stats import Stats, collect
from headrace.runtime.trace import Trace
from headrace.tensors.lazy import Lazy
from headrace.tensors.source import Missing


class Handle:
    """It does not keep the model alive."""

    def __init__(self, engine: Engine) -> None:
        self.missing_keys: list[str] = []
        self.unexpected_keys: list[str] = []
        self._holding: set[int] = set()
        """The identities of the modules that `resident` holds now."""
        self.attach(engine)

    def attach(self, engine: Engine) -> None:
        self._reference, self._record = weakref.ref(engine), engine.record
        engine.handle = self

    @property
    def _engine(self) -> Engine:
        engine = self._reference()
        if engine is None or engine.closed:
            raise HeadraceError("This handle's model is no longer offloaded. Call headrace.offload for a new one.")
        return engine

    @property
    def plan(self) -> Plan:
        """What lives where. It prints as a table."""
        if (engine := self._reference()) and not (engine.closed or engine.governor.paused):
            engine.refresh_if_changed()
        return self._record.plan

    def stats(self) -> Stats:
        """What has been moved, held and waited for. It never waits for the device."""
        return collect(self._record, engine.store if (engine := self._reference()) else None)

    @contextmanager
    def trace(self) -> Iterator[Trace]:
        """Record every read, copy, wait and call inside. The value has `save(path)`, for .html and .json."""
        journal, backend = self._record.ledger.journal, self._engine.store.backend
        trace = Trace(self._record, ", ".join(type(root).__name__ for root in self._engine.roots.values()))
        journal.set_clocks(backend)
        try:
            journal.listeners += (trace.add,)
            yield trace
        finally:
            try:
                journal.settle(wait=True)
            finally:
                journal.listeners = tuple(listener for listener in journal.listeners if listener != trace.add)
                trace.look()

    def wait(self) -> None:
        """Return once the resident weights have arrived. On the CPU they are read in the background."""
        self._engine.finish_loading()

    def resize(self, ram: Any = None, vram: Any = None) -> None:
        """Set new budgets. If one is too small, raises `BudgetError` and changes nothing."""
        self._engine.configure(self._engine.options.with_budgets(ram, vram))

    def release(self, nbytes: Any = None, *, tier: str | None = None, module: Any = None) -> int:
        """Free that much, or everything, of "vram", "ram" or both, of one module or all. Returns the bytes freed.

        The next call of the model brings back what it needs.
        """
        engine = self._engine
        if tier not in (None, "vram", "ram"):
            raise OptionError(f"tier={tier!r} is not one of 'vram', 'ram' or None.")
        with engine.turn, engine.working():
            budgets = engine.governor.budgets
            tiers = [kind for kind in budgets.asked if tier in (None, kind.option) or engine.store.backend.shares_ram]
            size = None if nbytes is None else parse_size("nbytes", nbytes, words=())
            weights = engine.store.weights
            weights = [
                weight for weight in weights if not any(slot.module_id in self._holding for slot in weight.slots)
            ]
            if module is not None:
                inside = {id(inner) for inner in self._modules(module)}
                names = {weight.name for weight in weights if any(slot.module_id in inside for slot in weight.slots)}
                weights = [weight for weight in weights if names & {weight.name, weight.name.rpartition(".")[0]}]
            amount = None if size is None else size.of(budgets.memory(tiers[0])[1] if tiers else 0)
            return release(engine.governor, tiers, weights, amount, rings=module is None) if tiers else 0

    @contextmanager
    def resident(self, module: Any) -> Iterator[None]:
        """The module is wholly on the device inside, and let go afterwards, also after an exception.

        Raises `BudgetError` if the budget cannot hold it.
        """
        engine = self._engine
        kept = engine.selection.keep
        added, entered = {inner for inner in self._modules(module) if inner not in kept}, False
        try:
            with engine.turn:
                kept.update(added)
                engine.refresh()
                engine.finish_loading()
            self._holding |= set(map(id, added))
            entered = True
            yield
        finally:
            kept.difference_update(added)
            self._holding -= set(map(id, added))
            engine.store.invalidate("a module need no longer be resident")
            if entered and added and not engine.closed:
                self.release(tier=engine.governor.budgets.top, module=module)

    def _modules(self, pattern: Any) -> set[nn.Module]:
        """The modules that a name, glob, class or module stands for, and all that is inside them."""
        return within(find(self._engine.roots, "module", [pattern]))

    def remove(self) -> None:
        """Leave a plain model that needs neither headrace nor the file.

        If that would not fit in memory, raises `BudgetError` and changes nothing.
        """
        engine = self._reference()
        if engine is None or engine.closed:
            return
        with engine.turn, engine.working():
            engine.refresh_if_changed()
            tier, weights = engine.governor.budgets.top, engine.store.weights
            needed = sum(self._record.plan.fixed.values())
            needed += sum(weight.storage.nbytes for weight in weights if weight.slots)
            room = engine.governor.budgets.memory(tier)[0] + engine.governor.budgets.gauge(tier).held
            if needed > room:
                raise BudgetError(
                    f"The plain model needs {format_size(needed)} of {tier}, and only {format_size(room)} can be had. "
                    "It stays offloaded.",
                    tier.value,
                    needed,
                )
            engine.store.invalidate(
                "all weights are being loaded"
            )  # If that fails, the next call goes back to the plan.
            engine.store.interrupt()
            engine.store.tiers.bring_all()
            plain = [
                (found, found.tensor.lend())
                for found in find_tensors(engine.roots, {}, {})
                if isinstance(found.tensor, Lazy) and not isinstance(found.tensor._storage.source, Missing)
            ]
            engine.close()
            for found, value in plain:
                found.tensor._storage.mark_dirty()  # type: ignore[attr-defined]
                put(found.tensor, found.slots, value)
