"""What a gate does when an allocation fails: shed weights, fall back to the CPU, or give up and explain."""

import logging
from typing import TYPE_CHECKING

from torch import nn

from headrace.runtime.model.selection import named_modules
from headrace.runtime.recovery import shortage
from headrace.torch_private import never_compiled

if TYPE_CHECKING:
    from headrace.runtime.engine import Engine

log = logging.getLogger("headrace")


@never_compiled
def make_room(engine: "Engine", error: Exception, module: nn.Module) -> bool:
    """After an allocation failed inside `module`. True if it is worth calling that again."""
    wanted = shortage.bytes_wanted(error)
    if any(_shed(each, wanted) for each in _may_shed(engine)):
        return True
    culprit = shortage.small_culprit(error, set(module.modules())) if engine.store.backend.has_vram else None
    if culprit is not None:
        name = next(name for name, each in named_modules(engine.roots) if each is culprit)
        engine.let_fall_back(name, culprit)
        log.warning("%r does not fit on %s, so it computes on the CPU.", name, engine.store.backend.device)
    return culprit is not None


@never_compiled
def give_up(engine: "Engine", error: Exception) -> None:
    """A pass has failed. If that was for lack of memory, see that the user's next call has all that there is."""
    if (wanted := shortage.bytes_wanted(error)) is None:
        return
    if sum(_shed(each, None) for each in _may_shed(engine)):
        error.add_note("headrace has shed weights, but could not safely repeat this call. Call the model again.")
        return
    budgets, backend = engine.governor.budgets, engine.store.backend
    weights, (free, total) = budgets.gauge(budgets.top).held, budgets.memory(budgets.top)
    others = (backend.allocated() or (total - free, 0))[0] - weights
    raise shortage.explain(backend.device, budgets.top.value, weights, max(others, 0), wanted) from error


def _may_shed(engine: "Engine") -> "list[Engine]":
    device = engine.store.backend.device
    return [engine, *(each for each in engine.neighbours() if not each.threads and each.store.backend.device == device)]


def _shed(engine: "Engine", wanted: int | None) -> bool:
    with engine.working():
        return not engine.governor.paused and engine.governor.shed(wanted)
