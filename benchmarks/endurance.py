"""Whether memory, threads and descriptors stay flat over 5,000 passes, and over 200 models loaded and deleted."""

import ctypes
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import psutil
import torch

from benchmarks import models, steps, subjects
from benchmarks.checks import Check, Settings, main
from benchmarks.spec import MB
from benchmarks.subjects import Subject

FLAT = 5 * MB
LENGTHS = range(1, 26)


def holdings() -> tuple[int, int, int]:
    """The bytes, threads and descriptors of this process, without what the allocator merely keeps for later."""
    gc.collect()
    time.sleep(0.2)  # For threads that have been told to stop.
    ctypes.CDLL(None).malloc_trim(0)
    process = psutil.Process()
    memory = process.memory_info()
    return memory.rss - memory.shared, process.num_threads(), process.num_fds()


def repeat(case: str, work: Callable[[int], bool], count: int) -> Check:
    """`work` tells whether its output was right. Caches may fill during the first fifth."""
    settled = count // 5
    wrong = sum(not work(number) for number in range(settled))
    before = holdings()
    wrong += sum(not work(number) for number in range(settled, count))
    nbytes, threads, descriptors = (now - then for now, then in zip(holdings(), before, strict=True))
    return Check(
        f"{count:,} {case}",
        f"{nbytes / MB:+.1f} MB, {threads:+} threads, {descriptors:+} descriptors",
        f"flat, within {FLAT // MB} MB",
        nbytes <= FLAT and threads <= 0 and descriptors <= 0,
        not wrong,
    )


def passes(subject: Subject, count: int) -> Check:
    plain, model = subject.plain(), subject.offloaded(subject.model.nbytes // 2)
    cases = [(steps.prompt(model, "cpu", length), steps.prompt(plain, "cpu", length)()) for length in LENGTHS]

    def work(number: int) -> bool:
        step, expected = cases[number % len(cases)]
        return torch.equal(step(), expected)

    return repeat("streaming passes of varied lengths", work, count)


def lives(chosen: Sequence[Subject], count: int) -> Check:
    expected = {subject: subject.inputs.small(subject.plain(), "cpu")() for subject in chosen}
    cases = [(subject, budget) for budget in ("min", "auto") for subject in chosen]

    def work(number: int) -> bool:
        subject, budget = cases[number % len(cases)]
        return torch.equal(subject.inputs.small(subject.offloaded(budget), "cpu")(), expected[subject])

    return repeat("models loaded, run and deleted", work, count)


def checks(settings: Settings) -> Iterator[Check]:
    llama = Subject("llama", models.narrow_llama(settings.dir, 2, sharded=True))
    share = settings.rounds / (5 if settings.small else 1)
    if settings.wants("passes"):
        yield passes(llama, int(5000 * share))
    if settings.wants("models"):
        yield lives([llama, *subjects.real(replace(settings, small=True, only=()))], int(200 * share))


if __name__ == "__main__":
    main("endurance", checks)
