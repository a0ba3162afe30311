"""A fixed list of jobs for background threads, of which any can be wanted first, or withdrawn."""

import atexit
import os
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial

from headrace.transfer.reader import THREADS
from headrace.transfer.workers import Job

LOOK_EVERY = 0.02
"""In seconds, for whether a pause has ended."""


class Backlog:
    """Jobs, and threads that take them in order and then end. They skip ahead to a job that is waited for."""

    def __init__(self) -> None:
        self.jobs: list[Job] = []
        self.is_paused: Callable[[], bool] = bool
        """While it is, they take only jobs that are waited for."""
        self.bytes_left = 0
        """Of the jobs that have neither begun nor been withdrawn."""
        self._sizes: list[int] = []
        self._wanted: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._waiting: dict[int, Job] = {}
        self._next = 0
        self._threads: list[threading.Thread] = []

    def add(self, work: Callable[[], None], nbytes: int) -> int:
        self._sizes.append(nbytes)
        self.bytes_left += nbytes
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
            try:
                at = self._wanted.get(block=(is_paused := self.is_paused()), timeout=LOOK_EVERY)
            except queue.Empty:
                if is_paused:
                    continue
                at = self._next
            self._next = (at + 1) % len(self.jobs)
            if job := self._take(at):
                job.run()

    def _take(self, number: int) -> Job | None:
        if job := self._waiting.pop(number, None):
            self.bytes_left -= self._sizes[number]
        return job

    def wait(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._wanted.put(number)
        for number in numbers:
            self.jobs[number].join()

    def withdraw(self, numbers: Sequence[int]) -> list[Job]:
        """Drop the jobs that have not begun. Returns the others."""
        for number in numbers:
            if job := self._take(number):
                job.drop()
        return [self.jobs[number] for number in numbers if not self.jobs[number].cancelled]

    def join(self, cancel: bool) -> None:
        self.withdraw(list(self._waiting) if cancel else ())
        for thread in self._threads:
            thread.join()

    def abandon(self) -> None:
        """For a forked child, which has none of the threads."""
        self._waiting.clear()
        self.bytes_left = 0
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
