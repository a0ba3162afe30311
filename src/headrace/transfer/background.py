"""Reads resident weights while the model already runs, straight into the memory where it stays.

A pass that needs one sooner waits for it, unless the system hands out fresh pages more slowly than the file is read, as
a virtual machine may. Such a pass streams the weight, for its first use, through a ring whose pages serve many times.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from headrace.backends import Backend, host
from headrace.tensors.layout import PAGE, window
from headrace.tensors.source import Stored
from headrace.transfer.backlog import Backlog
from headrace.transfer.ledger import Ledger
from headrace.transfer.openmp import PassiveWaiting
from headrace.transfer.reader import THREADS, Read, Reader, groups_of, reads_of, size_of
from headrace.transfer.ring import Ring

WORTH_STREAMING = 0.1
"""In seconds that the remaining pages would take."""
LARGEST_RING = 256 << 20
LONGEST_PAUSE = 0.5
"""In seconds since a weight was last streamed."""


class _Cost:
    """Seconds a byte, for one thread. Older samples fade."""

    _nbytes = _seconds = 0.0

    def add(self, nbytes: int, seconds: float) -> None:
        self._nbytes, self._seconds = 0.75 * self._nbytes + nbytes, 0.75 * self._seconds + seconds

    def of(self, nbytes: int) -> float:
        return nbytes * self._seconds / max(self._nbytes, 1)


class Loader:
    """What the weights that one plan brings have in common."""

    def __init__(self, backend: Backend, ledger: Ledger, mode: str) -> None:
        self.backend, self.ledger, self.backlog = backend, ledger, Backlog()
        self._reader, self._first_pass = Reader(mode, ledger.disk_speed), ledger.journal.passes
        self._ring: Ring | None = None
        self._passive: PassiveWaiting | None = None
        self._pages, self._reads = _Cost(), _Cost()

    def load(self, reads: list[Read], data: torch.Tensor, unwritten: host.Unwritten) -> None:
        self.trim()
        began = time.thread_time()  # So that waiting for the GIL or for a core does not make pages look slow.
        for piece, at in reads:
            host.touch(data[at : at + piece.nbytes])
        unwritten.write(nbytes := size_of(reads))
        for_pages = time.thread_time() - began
        self.read(reads, data)
        self._pages.add(nbytes, for_pages)

    def trim(self) -> None:
        """No budget has to count the ring while it is smaller than the counted memory that has no pages yet."""
        if (ring := self._ring) and ring.nbytes > self.backlog.bytes_left:
            self._ring = None

    def read(self, reads: list[Read], out: torch.Tensor) -> None:
        for task in self._reader.tasks(reads, out, watch=self._timing, once=True):
            task()

    @contextmanager
    def _timing(self, nbytes: int) -> Iterator[None]:
        began = time.perf_counter()
        with self.ledger.journal.reading("", nbytes):
            yield
        self._reads.add(nbytes, time.perf_counter() - began)

    def stream(self, stored: Stored, offset: int) -> torch.Tensor | None:
        """The bytes in the ring, `offset` into a page. None if it is better to wait for them."""
        left = self.backlog.bytes_left
        if self._pages.of(left) <= max(self._reads.of(left), WORTH_STREAMING * THREADS):
            return None
        ring = self._ring = self._ring or Ring(self.backend.allocate(min(left // 2 + 1, LARGEST_RING)))
        if 2 * stored.nbytes > ring.nbytes or not (taken := ring.take(offset + stored.nbytes)):
            return None
        # Getting pages would take the cores from the first result.
        journal, first, until = self.ledger.journal, self._first_pass, time.perf_counter() + LONGEST_PAUSE
        self._passive = self._passive or PassiveWaiting(lambda: journal.disk_seconds)
        self.backlog.is_paused = lambda: journal.passes == first and time.perf_counter() < until
        out, reads = window(taken[0], offset, stored.nbytes), reads_of(stored)
        self.ledger.bytes_read += stored.nbytes
        if len(list(groups_of(reads))) == 1:
            self.read(reads, out)
            return out
        try:
            for job in self._reader.read(reads, out, watch=self._timing, once=True):
                job.wait()
        finally:
            self._reader.stop()
        return out


class Arrival:
    """One weight's bytes on their way into `data`. The reads are dropped with it."""

    _numbers: Sequence[int] = ()
    _streamed_in_pass = -1

    def __init__(self, stored: Stored, data: torch.Tensor, loader: Loader) -> None:
        self._stored, self._data, self._loader, self._backlog = stored, data, loader, loader.backlog
        unwritten = host.Unwritten(stored.nbytes)
        self._numbers = [
            self._backlog.add(partial(loader.load, reads, data, unwritten), size_of(reads))
            for reads in groups_of(reads_of(stored))
        ]
        loader.ledger.bytes_read += stored.nbytes

    def __del__(self) -> None:
        if self._numbers:  # Ctrl-C may have come before it had any.
            self._backlog.withdraw(self._numbers)

    @property
    def is_complete(self) -> bool:
        return all(self._backlog.jobs[number].succeeded for number in self._numbers)

    def stream(self) -> torch.Tensor | None:
        """A copy for one use, if that is quicker than `wait`. It is not for a weight that a pass uses again."""
        before, self._streamed_in_pass = self._streamed_in_pass, self._loader.ledger.journal.passes
        if self.is_complete or before == self._streamed_in_pass:
            return None
        return self._loader.stream(self._stored, self._data.data_ptr() % PAGE)

    def wait(self) -> torch.Tensor:
        """If a read has failed or was dropped, this thread reads the weight again, and so gets any error itself."""
        if self.is_complete:
            return self._data
        backend, ledger = self._loader.backend, self._loader.ledger
        began, waiting = time.perf_counter(), ledger.journal.begin_wait(backend)
        self._backlog.wait(self._numbers)
        if not self.is_complete:
            self._loader.read(reads_of(self._stored), self._data)
            ledger.bytes_read += len(self._data)
        ledger.stall_seconds += time.perf_counter() - began
        ledger.journal.end_wait("", waiting, backend)
        return self._data

    def cancel(self) -> None:
        """Once this returns, no thread holds the memory."""
        for job in self._backlog.withdraw(self._numbers):
            job.join()
        self._loader.trim()


def begin(wanted: Sequence[tuple[Stored, torch.Tensor]], backend: Backend, ledger: Ledger, mode: str) -> list[Arrival]:
    """Start reading each source into its fresh RAM, in this order."""
    loader = Loader(backend, ledger, mode)
    arrivals = [Arrival(stored, data, loader) for stored, data in wanted]
    loader.backlog.start()
    return arrivals
