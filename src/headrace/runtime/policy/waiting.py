"""Watches how the passes of a model on the CPU share their time with the disk.

Where they do little but wait for a slow disk, a deep ring hides nothing, and costs resident bytes. And where they wait
for much of the time, torch's idle threads should leave their cores to the reads. Elsewhere waking them costs more.
"""

import time

import numpy

from headrace.transfer.ledger import Ledger
from headrace.transfer.openmp import PassiveWaiting

SLOW_DISK = 5e8
"""In bytes a second, for one thread. A faster disk needs large reads, and several at once."""
SHORTEST_LOOK = 0.2
SLOW_BEGINS, SLOW_ENDS = 0.7, 0.4
BUSY_BEGINS, BUSY_ENDS = 0.25, 0.15
"""Shares of the passes' time that goes to waiting."""


class Waiting:
    def __init__(self, ledger: Ledger) -> None:
        self.disk_is_slow = False
        self._ledger = ledger
        self._seconds = numpy.zeros(2)
        self._began: numpy.ndarray | None = None
        self._passive: PassiveWaiting | None = None

    def _clocks(self) -> numpy.ndarray:
        return numpy.array([time.perf_counter(), self._ledger.stall_seconds])

    def begin_pass(self, streams: bool) -> bool:
        """True if `disk_is_slow` has changed."""
        before, (passes, waited) = self.disk_is_slow, self._seconds.tolist()
        if passes >= SHORTEST_LOOK:
            waits = waited > (SLOW_ENDS if before else SLOW_BEGINS) * passes
            self.disk_is_slow = waits and self._ledger.disk_speed.is_below(SLOW_DISK)
            is_busy = streams and waited > (BUSY_ENDS if self._passive else BUSY_BEGINS) * passes
            if not (is_busy and self._passive and self._passive.is_in_force):
                journal = self._ledger.journal
                self._passive = PassiveWaiting(lambda: journal.disk_seconds) if is_busy else None
            self._seconds /= 2
        changed = self.disk_is_slow != before
        self._began = None if changed else self._clocks()  # A new plan reads more.
        return changed

    def end_pass(self) -> None:
        if self._began is not None:
            self._seconds += self._clocks() - self._began
        self._began = None
