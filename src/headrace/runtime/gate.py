"""The gate that stands in for a module's call: it binds the module's weights for as long as the call lasts.

Gates are only for speed. Without one, each placeholder still loads itself when an operator uses it.
"""

import threading
import time
import weakref
from collections.abc import Callable
from itertools import chain, starmap
from operator import methodcaller
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from headrace import torch_private
from headrace.planning.plan import Need
from headrace.runtime import stats
from headrace.runtime.memory.weights import Bound, Slot
from headrace.runtime.model.blocks import Block, Site
from headrace.runtime.recovery import purity, shedding, shortage
from headrace.runtime.recovery.purity import Before
from headrace.tensors.lazy import Lazy
from headrace.tensors.subclass import inner_names
from headrace.torch_private import CALL, never_compiled, transparent_to_compiler

if TYPE_CHECKING:
    from headrace.runtime.engine import Engine

_call_of, _forward_of = methodcaller("get", CALL), methodcaller("get", "forward")


class Gate:
    def __init__(self, engine: "Engine", module: nn.Module) -> None:
        self.engine, self.module = engine, weakref.ref(module)
        self._inner: Callable[..., Any] | None = vars(module).get(CALL)
        self.compiled = self._inner is not None
        self.name = self.component = ""
        self.is_root = self.is_block = False
        self.falls_back = False
        """Whether the module computes on the CPU when the device has no room for it."""
        self._parts: list[tuple[Block, list[Slot]]] = []
        self._tables: list[dict[str, Any]] = []
        self._attributes: list[dict[str, Any]] = []
        self._wrapped: list[tuple[torch.Tensor, str]] = []
        self._seen: list[int] = []

    @classmethod
    def install(cls, engine: "Engine", site: Site, is_root: bool) -> "Gate":
        gate = gate_of(site.module) or cls(engine, site.module)
        parts: dict[int, list[Slot]] = {}
        for weight, slots in site.slots.items():
            parts.setdefault(weight.block, []).extend(slot for slot in slots if slot.bindable)
        gate._parts = [(engine.store.blocks[index], slots) for index, slots in parts.items()]
        gate.engine, gate.name, gate.component = engine, site.name, site.component
        gate.is_root, gate.is_block = is_root, site.is_block
        vars(site.module)[CALL] = gate
        return gate

    def remove(self) -> None:
        if (module := self.module()) is not None and gate_of(module) is self:
            del vars(module)[CALL]
            if self._inner:
                vars(module)[CALL] = self._inner

    def __reduce__(self) -> Any:
        return type(None), ()  # A copy of the module is not behind this gate.

    def watch(self) -> None:
        """Remember what is inside the module, to notice new parameters, modules and compilations."""
        root = self.module()
        modules = list(root.modules()) if root is not None else []
        self._attributes = [vars(module) for module in modules[1:]]
        self._tables = []
        for parameters, buffers, children in map(torch_private.tables, modules):
            streams_buffers = any(isinstance(each, Lazy) for each in buffers.values())
            self._tables += (parameters, children, buffers) if streams_buffers else (parameters, children)
        entries = chain.from_iterable(map(dict.values, self._tables))
        self._wrapped = [(each, name) for each in entries for name in inner_names(each)]  # A cast swaps these.
        self._seen = self._look()

    def _look(self) -> list[int]:
        entries = chain.from_iterable(map(dict.values, self._tables))
        entries = chain(entries, starmap(getattr, self._wrapped))
        return list(map(id, chain(entries, map(_call_of, self._attributes), map(_forward_of, self._attributes))))

    def has_changed(self) -> bool:
        return self._look() != self._seen

    @transparent_to_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        engine, thread = self.engine, threading.get_ident()
        if not self.compiled and torch_private.compiler_callback():
            self.compiled = engine.store.stale = True
        if thread in engine.threads or torch_private.in_backward():
            return self._run(args, kwargs)
        if self.is_root:
            with engine.turn:
                return self._pass(engine, thread, args, kwargs)
        return self._pass(engine, thread, args, kwargs)  # Takes no turn: the model's own threads may be calling.

    @transparent_to_compiler
    def _pass(self, engine: "Engine", thread: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            engine.threads.add(thread)
            began = time.perf_counter()
            engine.begin_pass(self, args, kwargs)
            try:
                result = self._run(args, kwargs)
            except (RuntimeError, MemoryError) as error:
                shedding.give_up(engine, error)
                raise
            engine.end_pass()
            stats.end_pass(engine, self.component, began)
            return result
        finally:
            engine.threads.discard(thread)

    @transparent_to_compiler
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.module()
        assert module is not None
        call = self._inner or torch_private.plain_call(module)
        journal, backend = self.engine.ledger.journal, self.engine.store.backend
        while True:
            before = self._before(module, args, kwargs)
            bound: list[tuple[Slot, Bound | None]] = []
            timing = journal.enter(self.name, backend) if self.is_block else None
            try:
                try:
                    if self._parts and not torch_private.in_transform():
                        self._bind(bound)
                    return call(*args, **kwargs)
                finally:
                    self._unbind(bound)
                    if timing is not None:
                        journal.leave(timing, backend)
            except (RuntimeError, MemoryError) as error:
                if not self._may_repeat(module, args, kwargs, before, error):
                    raise
                if not (self.falls_back or shedding.make_room(self.engine, error, module)):
                    raise
            if self.falls_back:
                return shortage.call_on_cpu(module, backend.device, args, kwargs)

    @never_compiled
    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Before | None:
        # Watching costs microseconds for each module inside, which a short pass would feel.
        governor = self.engine.governor
        if governor.is_watchful or self.falls_back or type(module) in purity.STATELESS:
            return purity.observe(module, (args, kwargs), self.engine.store.backend.device)
        return None

    @never_compiled
    def _may_repeat(self, module: nn.Module, args: Any, kwargs: Any, before: Before | None, error: Exception) -> bool:
        return shortage.bytes_wanted(error) is not None and purity.rewind(module, (args, kwargs), before)

    @never_compiled
    def _bind(self, bound: list[tuple[Slot, Bound | None]]) -> None:
        # Autograd would hold on to a passing view, and give it the gradient. So with gradients on, placeholders stay.
        store, grad = self.engine.store, torch.is_grad_enabled()
        with store.lock:
            store.entries += 1
            for block, slots in self._parts:
                if block.index >= len(store.blocks) or store.blocks[block.index] is not block:
                    return  # Another thread has just made a new plan.
                if block.need is Need.ORDERED:
                    block.count, block.counted = block.count + 1, store.entries
                brings = self.is_block and not grad and not block.is_partial
                if brings:
                    store.arrive(block)
                elif block.need is Need.ROUTED and not block.streams:
                    store.experts.use(block)
                for slot in slots:
                    if brings or (slot.placeholder._cell.resident and not (grad and slot.placeholder.requires_grad)):
                        bound.append((slot, slot.bind()))

    @never_compiled
    def _unbind(self, bound: list[tuple[Slot, Bound | None]]) -> None:
        for slot, view in bound:
            if view is not None:
                slot.unbind(view)
        bound.clear()  # A traceback may keep this list for long.
        self.engine.store.end_loans()


def gate_of(module: nn.Module) -> Gate | None:
    gate = vars(module).get(CALL)
    return gate if isinstance(gate, Gate) else None


def is_compiled(module: nn.Module) -> bool:
    if gate := gate_of(module):
        return gate.compiled or torch_private.is_compiled(vars(module).get("forward"))
    return any(torch_private.is_compiled(vars(module).get(name)) for name in (CALL, "forward"))
