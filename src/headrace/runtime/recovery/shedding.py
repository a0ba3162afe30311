"""What is done when an allocation fails: shed weights, or give up and explain."""

from collections.abc import Sequence

import torch

from headrace.runtime.policy.governor import Governor
from headrace.runtime.recovery import shortage
from headrace.torch_private import outside_inference_mode


def shed(governor: Governor, wanted: int | None) -> bool:
    """True if memory was freed. None asks for all that there is."""
    with governor.store.lock, outside_inference_mode(), torch.no_grad():
        return not governor.paused and governor.shed(wanted)


def give_up(governors: Sequence[Governor], error: Exception) -> None:
    """A pass of the first has failed. If that was for lack of memory, see that the next call has all that there is."""
    if (wanted := shortage.bytes_wanted(error)) is None:
        return
    if sum(shed(governor, None) for governor in governors):
        error.add_note("headrace has shed weights, but could not safely repeat this call. Call the model again.")
        return
    budgets, backend = governors[0].budgets, governors[0].store.backend
    weights, (free, total) = budgets.gauge(budgets.top).held, budgets.memory(budgets.top)
    others = (backend.allocated() or (total - free, 0))[0] - weights
    raise shortage.explain(backend.device, budgets.top.value, weights, max(others, 0), wanted) from error
