"""Frees memory on request, for host applications that have other uses for it."""

from collections.abc import Sequence

from headrace.planning.plan import Tier
from headrace.runtime.model.weights import Weight
from headrace.runtime.policy.governor import Governor
from headrace.tensors.layout import CPU


def release(
    governor: Governor, tiers: Sequence[Tier], weights: Sequence[Weight], nbytes: int | None, rings: bool
) -> int:
    """Let go of `weights` in `tiers` until `nbytes` are free, and then of the rings if `rings`. Returns the bytes."""
    store, top = governor.store, governor.budgets.top
    held = store.tiers
    gauges = [governor.budgets.gauge(tier) for tier in tiers]
    governor.paused, governor.budgets.resting = True, rings and nbytes is None
    store.interrupt()
    held.ordered.cancel()
    before = sum(gauge.held for gauge in gauges)

    def freed() -> int:
        return before - sum(gauge.held for gauge in gauges)

    # What needs no writing goes first.
    for weight in sorted(weights, key=lambda weight: (weight.keep, weight.origin() is None, weight.uses)):
        if nbytes is not None and freed() >= nbytes:
            break
        if top in tiers:
            weight.on_device = False
        if weight.below is None or governor.budgets.tier_on(weight.below) in tiers:
            # Leaving only the GPUs, a weight waits in RAM if there is room, so that resuming is quick.
            weight.below = CPU if Tier.RAM not in tiers and held.has_room(CPU, weight.storage.held_bytes) else None
        held.place([weight])
    if rings and (nbytes is None or freed() < nbytes):
        if top in tiers:
            held.drop_rings()
        else:
            for streamer in (held.ordered, held.routed):
                streamer.open(0, streamer.sizes[1])
    store.backend.empty_cache()
    return freed()
