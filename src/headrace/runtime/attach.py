"""Puts modules under an engine, taking them over from the one that they had."""

import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from headrace.errors import HeadraceError
from headrace.runtime.engine import ANCHOR, Engine, all_engines
from headrace.runtime.gate import gate_of
from headrace.runtime.handle import Handle
from headrace.runtime.model.selection import Roots
from headrace.runtime.options import Options
from headrace.tensors.lazy import Lazy
from headrace.torch_private import CALL

_first_calls = threading.Lock()


def attach(roots: Roots, options: Options, values: Mapping[int, torch.Tensor]) -> Handle:
    """Every refusal comes before the first change."""
    inside = {module for root in roots.values() for module in root.modules()}
    earlier = {engine for module in inside if (engine := _own_engine(module))}
    taken = {engine: {name for name, root in engine.roots.items() if root in inside} for engine in earlier}
    if not all(taken.values()):
        raise HeadraceError(
            "This module is part of a model that is already offloaded. "
            "Offload that whole model again with keep= or stream=, or call its handle's remove() first."
        )
    for old in earlier:  # So that what they hold is there to be counted and taken over.
        old.finish_loading()
    engine = Engine(roots, options)
    with engine.working():
        proposal = engine.propose(values)
        proposal.spill_first()
        handle = None
        for old, names in taken.items():
            with old.turn, old.working():
                if old.hand_over(names):
                    handle = old.handle
        if handle:
            handle.attach(engine)
        else:
            handle = Handle(engine)
        for root in roots.values():
            vars(root)[ANCHOR] = Anchor(engine, root)
        engine.carry_out(proposal)
        if proposal.more_tables:
            engine.refresh()
    return handle


def engine_of(module: nn.Module) -> Engine | None:
    """The engine of a module, or of the model inside a wrapper such as peft's."""
    return next((engine for inner in module.modules() if (engine := _own_engine(inner))), None)


def _own_engine(module: nn.Module) -> Engine | None:
    holder = gate_of(module) or vars(module).get(ANCHOR)
    if holder is not None:
        return holder.engine if isinstance(holder.engine, Engine) and not holder.engine.closed else None
    storages = (parameter._storage for parameter in module.parameters(recurse=False) if isinstance(parameter, Lazy))
    stores = {store for storage in storages if (store := storage.owner())}
    return next((engine for engine in all_engines() if engine.store in stores), None) if stores else None


class Anchor:
    """Keeps the engine alive if the root loses its gate, and gives a deep copy of the model an engine of its own."""

    def __init__(self, engine: Engine, root: nn.Module) -> None:
        self.engine, self._root = engine, weakref.ref(root)

    def __reduce__(self) -> Any:
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FirstCall | None":
        return _FirstCall.of(memo.get(id(self._root())), self.engine.options)


class _FirstCall:
    """A copy of a model is still empty when it is made, so it is offloaded when it is first called."""

    engine = None

    def __init__(self, module: nn.Module, options: Options) -> None:
        self._module, self._options = weakref.ref(module), options
        vars(module)[CALL] = self

    @classmethod
    def of(cls, module: nn.Module | None, options: Options) -> "_FirstCall | None":
        return None if module is None else cls(module, options)

    def __reduce__(self) -> Any:
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FirstCall | None":
        return self.of(memo.get(id(self._module())), self._options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None
        with _first_calls:
            if vars(module).get(CALL) is self:
                device = next(module.parameters(), torch.empty(0)).device
                attach({"": module}, self._options.for_copy(device), {})
        return module(*args, **kwargs)
