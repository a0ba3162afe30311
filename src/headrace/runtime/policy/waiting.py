"""Notices when passes do little but wait for a slow disk. A deep ring then hides nothing, and costs resident bytes."""

import time

from headrace.transfer.ledger import Ledger

SLOW_DISK = 5e8
"""In bytes a second, for one thread. A faster disk needs large reads, and several at once."""
SHORTEST_LOOK = 0.2
BEGINS, ENDS = 0.7, 0.4
"""Shares of the passes' time."""


class Waiting:
    def __init__(self, ledger: Ledger) -> None:
        self.disk_is_slow = False
        self._ledger = ledger
        self._seconds = self._waited = 0.0
        self._began: tuple[float, float] | None = None

    def begin_pass(self) -> bool:
        """True if the verdict has changed."""
        before = self.disk_is_slow
        if self._seconds >= SHORTEST_LOOK:
            waits = self._waited > (ENDS if before else BEGINS) * self._seconds
            self.disk_is_slow = waits and self._ledger.disk_speed.is_below(SLOW_DISK)
            self._seconds, self._waited = self._seconds / 2, self._waited / 2
        changed = self.disk_is_slow != before
        self._began = None if changed else (time.perf_counter(), self._ledger.stall_seconds)  # A new plan reads more.
        return changed

    def end_pass(self) -> None:
        if self._began:
            self._seconds += time.perf_counter() - self._began[0]
            self._waited += self._ledger.stall_seconds - self._began[1]
        self._began = None
