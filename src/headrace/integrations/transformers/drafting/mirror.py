"""A second tree of modules over a model's weights, whose calls the engine does not take for passes of that model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from headrace.runtime.engine import ANCHOR, Engine
from headrace.torch_private import CALL, tables

_BOUND_TO_THE_ORIGINAL = (ANCHOR, CALL, "forward")


def mirror(module: nn.Module, replacements: Mapping[Tensor, Tensor]) -> Any:
    """It has no gates and no hooks, and shares every tensor that is not replaced."""
    twin = object.__new__(type(module))
    vars(twin).update({name: value for name, value in vars(module).items() if name not in _BOUND_TO_THE_ORIGINAL})
    vars(twin).update(vars(nn.Module()), training=module.training)
    (parameters, buffers, children), own = tables(module), tables(twin)
    own[0].update({name: replacements.get(value, value) for name, value in parameters.items()})
    own[1].update(buffers)
    own[2].update({name: None if child is None else mirror(child, replacements) for name, child in children.items()})
    return twin


@contextmanager
def between_passes(engine: Engine) -> Iterator[None]:
    """Inside, using resident weights does not disturb the prefetching for the model's next pass."""
    with engine.turn:
        store = engine.store
        store.is_between_passes = True
        try:
            yield
        finally:
            store.is_between_passes = False
