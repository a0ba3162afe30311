"""Streaming from a disk that reads 150 MB/s, and from one that reads 500 MB/s."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from unittest import mock

from benchmarks import machine, subjects
from benchmarks.checks import Check, Settings, main, ms, steady
from benchmarks.spec import MB
from benchmarks.subjects import Reference
from benchmarks.targets import NEAR_THE_LIMIT
from headrace.backends import disk

RATES = (150 * MB, 500 * MB)
LONGEST_PASS = 3  # Seconds of reading, beyond which the slower disk is left out.


@contextmanager
def throttled(rate: float) -> Iterator[None]:
    """All threads share one bucket, which saves nothing up while the disk is idle."""
    read_at, lock, free_at = disk.read_at, threading.Lock(), 0.0

    def slow_read_at(fd: int, buffers: Sequence[memoryview], offset: int) -> int:
        nonlocal free_at
        with lock:
            done_at = free_at = max(free_at, time.perf_counter()) + sum(each.nbytes for each in buffers) / rate
        count = read_at(fd, buffers, offset)
        time.sleep(max(done_at - time.perf_counter(), 0))
        return count

    with mock.patch.object(disk, "read_at", slow_read_at):
        yield


def checks(settings: Settings) -> Iterator[Check]:
    for subject in subjects.real(settings):
        reference = Reference(subject, subject.inputs.small)
        compute, _ = steady(reference.step, 3)
        budget = reference.nbytes // 2
        for rate in RATES if budget <= LONGEST_PASS * min(RATES) else [max(RATES)]:
            step = subject.inputs.small(subject.offloaded(budget), "cpu")
            machine.drop_cache(subject.model.files)
            with throttled(rate):
                steady(step, 1)  # Later passes have a plan for what these used, and for how long they waited.
                seconds, outputs = steady(step, 2 * settings.rounds)
                del step
            share = reference.limit(compute, budget, rate) / seconds
            yield Check(
                f"{subject.name} in {budget / MB:,.0f} MB, at {rate // MB} MB/s",
                f"{ms(seconds)}, {share:.0%} of the limit",
                f"{NEAR_THE_LIMIT:.0%} of the limit",
                share >= NEAR_THE_LIMIT,
                reference.matches(outputs),
            )


if __name__ == "__main__":
    main("slow_disk", checks)
