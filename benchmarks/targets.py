"""The goals that a case can set for headrace."""

from functools import partial

from benchmarks.results import Outcome
from benchmarks.spec import MB, Target

NEAR_THE_LIMIT = 0.9


def faster_than_peers(factor: float) -> Target:
    """Where the factor lies beyond the limit, coming near the limit meets the goal."""
    return Target(f"{factor:g}× the best peer", partial(_faster_than_peers, factor))


def faster_than(factor: float, other: str) -> Target:
    return Target(f"{factor:g}× the speed of {other}", partial(_faster_than, factor, other))


def share_of_limit(share: float = NEAR_THE_LIMIT) -> Target:
    return Target(f"{share:.0%} of the limit", partial(_share_of_limit, share))


def within(margin: float, other: str) -> Target:
    return Target(f"within {margin:.0%} of {other}", partial(_within, margin, other))


def other_within(factor: float, other: str) -> Target:
    return Target(f"{other} in at most {factor:g}× the time", partial(_other_within, factor, other))


def time_of(factor: float, case: str) -> Target:
    return Target(f"at most {factor:g}× the time of {case.lower()}", partial(_time_of, factor, case))


def serves_many(factor: float, count: int, single: str) -> Target:
    """A case with `count` prompts, against the case named `single`, which has one."""
    return Target(f"{factor:g}× the tokens/s of one at a time", partial(_serves_many, factor, count, single))


def ram_over_budget(nbytes: int = 200 * MB) -> Target:
    return Target(f"peak RAM at most the budget plus {nbytes / MB:.0f} MB", partial(_ram_over_budget, nbytes))


def ram_against(share: float, other: str) -> Target:
    return Target(f"at most {share:.0%} of the peak RAM of {other}", partial(_ram_against, share, other))


def identical() -> Target:
    return Target("bit-identical output", _identical)


def _faster_than_peers(factor: float, outcome: Outcome) -> tuple[str, bool]:
    peer = outcome.samples[outcome.best_peer].time
    ratio = peer / outcome.samples["headrace"].time
    measured = f"{ratio:.2f}× {outcome.best_peer}"
    if ratio < factor and "plain" in outcome.samples and peer / outcome.limit < factor:
        share = outcome.share_of_limit("headrace")
        measured += f"; the limit allows {peer / outcome.limit:.2f}×, so {NEAR_THE_LIMIT:.0%} of it counts: {share:.0%}"
        return measured, share >= NEAR_THE_LIMIT
    return measured, ratio >= factor


def _faster_than(factor: float, other: str, outcome: Outcome) -> tuple[str, bool]:
    ratio = outcome.samples[other].time / outcome.samples["headrace"].time
    return f"{ratio:.2f}×", ratio >= factor


def _share_of_limit(goal: float, outcome: Outcome) -> tuple[str, bool]:
    share = outcome.share_of_limit("headrace")
    return f"{share:.1%}", share >= goal


def _within(margin: float, other: str, outcome: Outcome) -> tuple[str, bool]:
    excess = outcome.samples["headrace"].time / outcome.samples[other].time - 1
    return f"{excess:+.1%}", excess <= margin


def _other_within(factor: float, other: str, outcome: Outcome) -> tuple[str, bool]:
    ratio = outcome.samples[other].time / outcome.samples["headrace"].time
    return f"{ratio:.2f}×", ratio <= factor


def _time_of(factor: float, case: str, outcome: Outcome) -> tuple[str, bool]:
    ratio = outcome.samples["headrace"].time / outcome.run.samples[case]["headrace"].time
    return f"{ratio:.2f}×", ratio <= factor


def _serves_many(factor: float, count: int, single: str, outcome: Outcome) -> tuple[str, bool]:
    ratio = count * outcome.run.samples[single]["headrace"].time / outcome.samples["headrace"].time
    return f"{ratio:.1f}×", ratio >= factor


def _ram_over_budget(allowed: int, outcome: Outcome) -> tuple[str, bool]:
    excess = outcome.samples["headrace"].peak_ram - outcome.run.workload.ram
    return f"{excess / MB:+.0f} MB", excess <= allowed


def _ram_against(goal: float, other: str, outcome: Outcome) -> tuple[str, bool]:
    share = outcome.samples["headrace"].peak_ram / outcome.samples[other].peak_ram
    return f"{share:.0%}", share <= goal


def _identical(outcome: Outcome) -> tuple[str, bool]:
    same = outcome.identical("headrace")
    return f"{'equals' if same else 'differs from'} {outcome.run.workload.reference}", same
