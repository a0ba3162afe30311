"""A model that fits its budget, against the plain model."""

from collections.abc import Iterator
from statistics import median

import torch

from benchmarks import subjects
from benchmarks.checks import Check, Settings, main, ms, timed
from benchmarks.spec import Step

MARGIN = 0.03
SECONDS = 4  # For each case in a round.


def compare(case: str, plain: Step, offloaded: Step, device: str, seconds: float) -> Check:
    """Neighbouring passes are compared, each first in turn, so that drift cancels."""
    expected, identical = plain(), True
    offloaded()
    pairs: list[dict[Step, float]] = []
    while len(pairs) % 2 or sum(sum(pair.values()) for pair in pairs) < seconds:
        pairs.append(pair := {})
        for step in (plain, offloaded) if len(pairs) % 2 else (offloaded, plain):
            pair[step], output = timed(step, device)
            identical &= torch.equal(output, expected)
    ratios = [pair[offloaded] / pair[plain] for pair in pairs]
    excess = median(ratios) - 1
    error = 1.86 * median(abs(ratio - 1 - excess) for ratio in ratios) / len(pairs) ** 0.5  # A median's standard error.
    measured = f"{excess:+.1%} ± {error:.1%} of {ms(median(pair[plain] for pair in pairs))}, {len(pairs)} pairs"
    return Check(case, measured, f"within {MARGIN:.0%} of plain", excess <= MARGIN, identical)


def checks(settings: Settings) -> Iterator[Check]:
    seconds = settings.rounds * (1 if settings.small else SECONDS)
    for subject in subjects.for_this_machine(settings):
        both = subject.plain(), subject.offloaded()
        for size, prepare in [("small", subject.inputs.small), ("large", subject.inputs.large)]:
            plain, offloaded = (prepare(model, subject.device) for model in both)
            yield compare(f"{subject.name}, {size} input", plain, offloaded, subject.device, seconds)


if __name__ == "__main__":
    main("fit", checks)
