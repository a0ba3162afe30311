"""Reads resident weights while the model already runs: each one once, straight into the memory where it stays."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial

import torch

from headrace.backends import Backend, host
from headrace.tensors.source import Stored
from headrace.transfer.ledger import Ledger
from headrace.transfer.reader import THREADS, Reader
from headrace.transfer.workers import Job


class Backlog:
    """Jobs, and threads that take them in order and then end. They skip ahead to a job that is waited for."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self._waiting: dict[int, Job] = {}
        self._next = 0
        self._threads: list[threading.Thread] = []

    def add(self, work: Callable[[], None]) -> int:
        self.jobs.append(Job(work))
        self._waiting[len(self.jobs) - 1] = self.jobs[-1]
        return len(self.jobs) - 1

    def start(self) -> None:
        _backlogs().add(self)
        for _ in range(min(THREADS, len(self.jobs))):
            thread = threading.Thread(target=self._serve, name="headrace-load", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _serve(self) -> None:
        while self._waiting:
            at, self._next = self._next, (self._next + 1) % len(self.jobs)
            if job := self._waiting.pop(at, None):
                job.run()

    def wait(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            if number in self._waiting:
                self._next = number
            self.jobs[number].wait()

    def withdraw(self, numbers: Sequence[int]) -> list[Job]:
        """Drop the jobs that have not begun. Returns the others."""
        for number in numbers:
            if job := self._waiting.pop(number, None):
                job.drop()
        return [self.jobs[number] for number in numbers if not self.jobs[number].cancelled]

    def join(self, cancel: bool) -> None:
        self.withdraw(list(self._waiting) if cancel else ())
        for thread in self._threads:
            thread.join()


@cache
def _backlogs() -> weakref.WeakSet[Backlog]:
    """A fork waits for them, so that parent and child share the weights. An exit does not."""
    backlogs: weakref.WeakSet[Backlog] = weakref.WeakSet()

    def join_all(cancel: bool) -> None:
        for backlog in list(backlogs):
            backlog.join(cancel)

    atexit.register(join_all, cancel=True)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=partial(join_all, cancel=False))
    return backlogs


class Arrival:
    """One weight's bytes on their way. The reads are dropped with it."""

    def __init__(
        self, data: torch.Tensor, backlog: Backlog, numbers: list[int], backend: Backend, ledger: Ledger
    ) -> None:
        self._data, self._backlog, self._numbers = data, backlog, numbers
        self._backend, self._ledger = backend, ledger
        self._jobs = [backlog.jobs[number] for number in numbers]

    def __del__(self) -> None:
        self._backlog.withdraw(self._numbers)

    @property
    def is_done(self) -> bool:
        return all(job.done for job in self._jobs)

    def wait(self) -> torch.Tensor | None:
        """None if a read has failed. The weight is then read like any that is absent, and that tells of the error."""
        backend, ledger = self._backend, self._ledger
        began, waiting = time.perf_counter(), None if self.is_done else ledger.journal.begin_wait(backend)
        try:
            self._backlog.wait(self._numbers)
        except Exception:
            return None
        if waiting is not None:
            ledger.stall_seconds += time.perf_counter() - began
            ledger.journal.end_wait("", waiting, backend)
        return None if any(job.cancelled for job in self._jobs) else self._data

    def cancel(self) -> None:
        """Once this returns, no thread holds the memory."""
        for job in self._backlog.withdraw(self._numbers):
            job.join()


def begin(wanted: Sequence[tuple[Stored, torch.Tensor]], backend: Backend, ledger: Ledger, mode: str) -> list[Arrival]:
    """Start reading each source into its fresh RAM, in this order."""
    backlog, reader, arrivals = Backlog(), Reader(mode, ledger.disk_speed), []
    for stored, out in wanted:
        watch = partial(_reading, ledger, host.Unwritten(stored.nbytes))
        tasks = reader.tasks(list(zip(stored.ranges, stored.starts, strict=False)), out, watch=watch, once=True)
        arrivals.append(Arrival(out, backlog, list(map(backlog.add, tasks)), backend, ledger))
        ledger.bytes_read += stored.nbytes
    backlog.start()
    return arrivals


def _reading(ledger: Ledger, unwritten: host.Unwritten, nbytes: int) -> AbstractContextManager[object]:
    unwritten.write(nbytes)
    return ledger.journal.reading("", nbytes)
