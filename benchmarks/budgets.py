"""Budgets from "min" to everything, in ten steps."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import headrace
from benchmarks import machine, subjects
from benchmarks.checks import Check, Settings, main, ms, steady, timed
from benchmarks.spec import MB
from benchmarks.subjects import Reference, Subject
from headrace.transfer.openmp import PassiveWaiting

STEPS = 10
SHARE = 0.85
NOISE = 0.05  # By this much, a larger budget may seem slower.
PASSES = 3


def ladder(subject: Subject, reference: Reference) -> list[int]:
    """Even steps up to what the pass needs, and then all of the model."""
    model = subject.offloaded("min")
    least = next(iter(headrace.handle(model).plan.budgets.values()))
    steps = [least + (reference.nbytes - least) * step // (STEPS - 1) for step in range(STEPS - 1)]
    return [*steps, subject.model.nbytes + MB]


def accelerate_seconds(subject: Subject, budget: int, directory: Path) -> float:
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        step = subject.inputs.small(subject.accelerated(budget, Path(scratch)), subject.device)

        def cold() -> float:
            if subject.device == "cpu":
                machine.drop_cache([*subject.model.files, *Path(scratch).iterdir()])
            return timed(step, subject.device)[0]

        return median(cold() for _ in range(PASSES))


def overlapped_seconds(subject: Subject, reference: Reference, budget: int) -> float:
    """The plain model's step beside bare reads of what the budget lacks. In the limit, those are free."""

    def typical() -> float:
        files, missing = subject.model.files, reference.nbytes - budget
        return median(machine.beside_reads(reference.step, files, missing) for _ in range(PASSES))

    spinning, _passive = typical(), PassiveWaiting(time.perf_counter)
    return min(spinning, typical())


def sweep(subject: Subject, settings: Settings) -> Iterator[Check]:
    reference, device = Reference(subject, subject.inputs.small), subject.device
    budgets, bandwidth = ladder(subject, reference), subject.bandwidth()
    samples, outputs, computes = defaultdict(list), defaultdict(list), []
    for number in range(settings.rounds):
        for budget in budgets[:: -1 if number % 2 else 1]:
            computes.append(steady(reference.step, 1, device)[0])
            step = subject.inputs.small(model := subject.offloaded(budget), device)
            machine.drop_cache(subject.model.files)
            for _ in range(2):  # The second pass has a plan for what the first one used.
                step()
            headrace.handle(model).wait()
            seconds, made = steady(step, PASSES, device)
            samples[budget].append(seconds)
            outputs[budget] += made
            del step, model
    times = {budget: median(samples[budget]) for budget in budgets}
    for at, (budget, seconds) in enumerate(times.items()):
        share = reference.limit(median(computes), budget, bandwidth) / seconds
        slower = seconds / min(times[each] for each in budgets[: at + 1]) - 1
        measured = f"{ms(seconds)}, {share:.0%} of the limit"
        if slower > NOISE:
            measured += f", {slower:.0%} slower than in less memory"
        if at == STEPS // 2:
            measured += f", {accelerate_seconds(subject, budget, settings.dir) / seconds:.1f}× accelerate"
        if at == STEPS // 2 and device == "cpu":
            measured += f", {overlapped_seconds(subject, reference, budget) / seconds:.0%} of the measured limit"
        case, target = f"{subject.name} in {budget / MB:,.0f} MB", f"{SHARE:.0%}, and never slower"
        yield Check(case, measured, target, share >= SHARE and slower <= NOISE, reference.matches(outputs[budget]))


def checks(settings: Settings) -> Iterator[Check]:
    for subject in subjects.for_this_machine(settings):
        yield from sweep(subject, settings)


if __name__ == "__main__":
    main("budgets", checks)
