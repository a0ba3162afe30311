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
            self.jobs[number].join()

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

    def abandon(self) -> None:
        """For a forked child, which has none of the threads."""
        self._waiting.clear()
        for job in self.jobs:
            if not job.done:
                job.drop()


@cache
def _backlogs() -> weakref.WeakSet[Backlog]:
    """A fork waits for them, so that parent and child share the weights. An exit does not."""
    backlogs: weakref.WeakSet[Backlog] = weakref.WeakSet()

    def join_all(cancel: bool) -> None:
        for backlog in list(backlogs):
            backlog.join(cancel)

    def abandon_all() -> None:  # Ctrl-C ends the wait, but not the fork.
        for backlog in list(backlogs):
            backlog.abandon()

    atexit.register(join_all, cancel=True)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=partial(join_all, cancel=False), after_in_child=abandon_all)
    return backlogs


class Arrival:
    """One weight's bytes on their way into `data`. The reads are dropped with it."""

    _numbers: Sequence[int] = ()

    def __init__(
        self, stored: Stored, data: torch.Tensor, backlog: Backlog, reader: Reader, backend: Backend, ledger: Ledger
    ) -> None:
        self._data, self._backlog, self._backend, self._ledger = data, backlog, backend, ledger
        self._tasks = partial(reader.tasks, list(zip(stored.ranges, stored.starts, strict=False)), data, once=True)
        watch = partial(_reading, ledger, host.Unwritten(stored.nbytes))
        self._numbers = list(map(backlog.add, self._tasks(watch=watch)))
        ledger.bytes_read += stored.nbytes

    def __del__(self) -> None:
        if self._numbers:  # Ctrl-C may have come before it had any.
            self._backlog.withdraw(self._numbers)

    @property
    def is_complete(self) -> bool:
        return all(self._backlog.jobs[number].succeeded for number in self._numbers)

    def wait(self) -> torch.Tensor:
        """If a read has failed or was dropped, this thread reads the weight again, and so gets any error itself."""
        if self.is_complete:
            return self._data
        backend, ledger = self._backend, self._ledger
        began, waiting = time.perf_counter(), ledger.journal.begin_wait(backend)
        self._backlog.wait(self._numbers)
        if not self.is_complete:
            for task in self._tasks(watch=partial(ledger.journal.reading, "")):
                task()
            ledger.bytes_read += len(self._data)
        ledger.stall_seconds += time.perf_counter() - began
        ledger.journal.end_wait("", waiting, backend)
        return self._data

    def cancel(self) -> None:
        """Once this returns, no thread holds the memory."""
        for job in self._backlog.withdraw(self._numbers):
            job.join()


def begin(wanted: Sequence[tuple[Stored, torch.Tensor]], backend: Backend, ledger: Ledger, mode: str) -> list[Arrival]:
    """Start reading each source into its fresh RAM, in this order."""
    backlog, reader = Backlog(), Reader(mode, ledger.disk_speed)
    arrivals = [Arrival(stored, data, backlog, reader, backend, ledger) for stored, data in wanted]
    backlog.start()
    return arrivals


def _reading(ledger: Ledger, unwritten: host.Unwritten, nbytes: int) -> AbstractContextManager[object]:
    unwritten.write(nbytes)
    return ledger.journal.reading("", nbytes)
