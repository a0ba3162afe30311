"""The gate that stands in for a module's call.

Weights need no gate: each placeholder loads itself when an operator uses it. Gates mark the edges of a pass, time the
blocks, repeat a call that ran out of memory, and bind ordinary tensors for code that cannot take a placeholder.
"""

import threading
import weakref
from collections.abc import Callable
from itertools import chain, repeat, starmap
from operator import is_
from typing import Any, Protocol

import torch
from torch import nn

from headrace import torch_private
from headrace.runtime.memory.store import Store
from headrace.runtime.model import binding
from headrace.runtime.model.blocks import Block, GatedModule
from headrace.runtime.model.weights import Slot
from headrace.runtime.policy.governor import Governor
from headrace.runtime.recovery import purity, shortage
from headrace.runtime.recovery.purity import Before
from headrace.tensors.lazy import Lazy
from headrace.tensors.subclass import inner_names
from headrace.torch_private import CALL, never_compiled, transparent_to_compiler


class Driver(Protocol):
    """What a gate needs of the engine."""

    store: Store
    governor: Governor
    closed: bool

    @property
    def is_watchful(self) -> bool: ...
    def run_pass(self, gate: "Gate", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...
    def make_room(self, error: Exception, module: nn.Module) -> bool: ...


class Gate:
    def __init__(self, engine: Driver, module: nn.Module) -> None:
        self.engine, self.module = engine, weakref.ref(module)
        self._inner: Callable[..., Any] | None = (
            inner if torch_private.is_compiled(inner := vars(module).get(CALL)) else None
        )
        self.compiled = self._inner is not None
        self.name = self.component = ""
        self.is_root = self.is_block = False
        self.falls_back = False
        """Whether the module computes on the CPU when the device has no room for it."""
        self._lends = False
        """Whether C++ code in the module has asked for the address of a weight."""
        self._binds = False
        self._blocks: list[Block] = []
        self._slots: list[Slot] = []
        self._entries: list[dict[str, Any]] = []
        self._empty: list[dict[str, Any]] = []
        self._attributes: list[dict[str, Any]] = []
        self._placeholders: list[Lazy] = []
        self._wrapped: list[tuple[torch.Tensor, str]] = []
        self._seen: list[object] = []

    @classmethod
    def install(cls, engine: Driver, gated: GatedModule, is_root: bool) -> "Gate":
        gate = gate_of(gated.module) or cls(engine, gated.module)
        blocks = dict.fromkeys(engine.store.blocks[weight.block] for weight in gated.slots)
        gate._blocks = list(blocks) if gated.is_block else []
        gate._slots = [slot for slots in gated.slots.values() for slot in slots if slot.bindable]
        gate.engine, gate.name, gate.component = engine, gated.name, gated.component
        gate.is_root, gate.is_block = is_root, gated.is_block
        gate._binds = gated.has_compiled_code
        vars(gated.module)[CALL] = gate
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
        self._entries = []
        for parameters, buffers, children in map(torch_private.tables, modules):
            streams_buffers = any(isinstance(buffer, Lazy) for buffer in buffers.values())
            self._entries += (parameters, children, buffers) if streams_buffers else (parameters, children)
        self._empty = [entries for entries in self._entries if not entries]
        self._entries = [entries for entries in self._entries if entries]
        values = list(chain.from_iterable(map(dict.values, self._entries)))
        self._placeholders = [value for value in values if isinstance(value, Lazy)]  # `swap_tensors` swaps their dicts.
        tensors = (value for value in values if isinstance(value, torch.Tensor))
        self._wrapped = [(value, name) for value in tensors for name in inner_names(value)]  # A cast swaps these.
        self._seen = self._look()

    def _look(self) -> list[object]:
        return [
            *chain.from_iterable(map(dict.values, self._entries)),
            *starmap(getattr, self._wrapped),
            *map(vars, self._placeholders),
            *map(dict.get, self._attributes, repeat(CALL)),
            *map(dict.get, self._attributes, repeat("forward")),
        ]

    def has_changed(self) -> bool:
        now = self._look()
        return any(self._empty) or len(now) != len(self._seen) or not all(map(is_, now, self._seen))

    @transparent_to_compiler
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        store = self.engine.store
        if not self.compiled and torch_private.compiler_callback():
            self.compiled = self._binds = True
            store.invalidate(f"{self.name or 'the model'} is compiled")
        if threading.get_ident() in store.threads or torch_private.in_backward():
            return self.run(args, kwargs)
        return self.engine.run_pass(self, args, kwargs)

    @transparent_to_compiler
    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, store = self.module(), self.engine.store
        assert module is not None
        call = self._inner or torch_private.plain_call(module)
        while True:
            before = self._before(module, args, kwargs)
            bound: list[tuple[Slot, binding.Bound]] = []
            entered = self._enter(store)
            try:
                try:
                    if self._binds or self._lends:
                        self._bind(bound)
                    return call(*args, **kwargs)
                finally:
                    self._leave(store, *entered, bound)
            except (RuntimeError, MemoryError) as error:
                if not self._recover(module, (args, kwargs), before, error):
                    raise
            if self.falls_back:
                return shortage.call_on_cpu(module, store.backend.device, args, kwargs)

    @never_compiled
    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Before | None:
        if (governor := self.engine.governor).looks_out:
            governor.before_block(self._blocks, (*args, *kwargs.values()))
        # Watching costs microseconds for each module inside, which a short pass would feel.
        if type(module) in purity.STATELESS or self.falls_back or self.engine.is_watchful:
            return purity.observe(module, (args, kwargs), self.engine.store.backend.device)
        return None

    @never_compiled
    def _enter(self, store: Store) -> tuple[int, Any]:
        loans, journal = store.enter(self._blocks), store.ledger.journal
        return loans, journal.enter(self.name, store.backend) if self.is_block else None

    @never_compiled
    def _leave(self, store: Store, loans: int, timing: Any, bound: list[tuple[Slot, binding.Bound]]) -> None:
        while bound:
            binding.unbind(*bound.pop())
        store.leave(loans)
        if timing is not None:
            store.ledger.journal.leave(timing, store.backend)

    @never_compiled
    def _recover(self, module: nn.Module, arguments: object, before: Before | None, error: Exception) -> bool:
        """True if the module is to be called again."""
        if torch_private.asked_for_an_address(error) and self.is_block and not (self._lends or torch.is_grad_enabled()):
            self._lends = True
            error.add_note("This C++ code gets ordinary tensors for weights from now on. Call the model again.")
            return purity.rewind(module, arguments, before)
        if shortage.bytes_wanted(error) is None or not purity.rewind(module, arguments, before):
            return False
        return self.falls_back or self.engine.make_room(error, module)

    @never_compiled
    def _bind(self, bound: list[tuple[Slot, binding.Bound]]) -> None:
        if torch_private.in_transform():
            return
        # Autograd would hold on to a lease, and give it the gradient. So with gradients on, placeholders mostly stay.
        grad = torch.is_grad_enabled()
        for slot in self._slots:
            if not isinstance(placeholder := slot.placeholder, Lazy):
                continue
            storage = placeholder._storage
            stays = storage.is_resident and not storage.packed and not (grad and placeholder.requires_grad)
            passes = self.is_block and not grad and not storage.table
            if (stays or passes) and (tensor := binding.bind(slot, self._lends)) is not None:
                bound.append((slot, tensor))


def gate_of(module: nn.Module) -> Gate | None:
    gate = vars(module).get(CALL)
    return gate if isinstance(gate, Gate) else None


def is_compiled(module: nn.Module) -> bool:
    if gate := gate_of(module):
        return gate.compiled or torch_private.is_compiled(vars(module).get("forward"))
    return any(torch_private.is_compiled(vars(module).get(name)) for name in (CALL, "forward"))
