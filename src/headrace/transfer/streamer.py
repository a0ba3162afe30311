"""The prefetch queue: keeps the disk and the bus busy with the batch that will be needed next.

On a GPU a load has two hops, each with its ring: files to pinned RAM, and from there to the device. That takes
three waits. The computation waits for the copy; the copy waits for the last computation on its span; and a reader
waits for the last copy out of its span. None of them blocks the calling thread on the device.
"""

import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from headrace.backends import Backend, Event
from headrace.tensors.layout import PAGE
from headrace.tensors.source import Stored
from headrace.transfer.batch import Batch, Route
from headrace.transfer.journal import Journal
from headrace.transfer.ledger import Ledger
from headrace.transfer.reader import PIECE, Reader, reads_of, size_of
from headrace.transfer.ring import Ring, Span
from headrace.transfer.workers import Job, Workers, on_worker_thread

log = logging.getLogger("headrace")

MOST_LOADS = 32


@dataclass(eq=False)
class Load:
    batch: Batch
    started: bool = False
    staging: tuple[torch.Tensor, Span | None] | None = None
    reads: list[Job] = field(default_factory=list)
    landing: torch.Tensor | None = None
    copy: Job | None = None


class Streamer:
    """Not thread-safe: its owner holds a lock."""

    def __init__(self, backend: Backend, ledger: Ledger, reader: str) -> None:
        self._backend, self._ledger, self._journal = backend, ledger, ledger.journal
        self._journal.readers.clear()  # After a fork, those threads are gone.
        self._reader, self._copier = Reader(reader, ledger.disk_speed), Workers("copy", 1)
        self.route = Route.RAM if not backend.has_vram else Route.STRAIGHT if reader == "gds" else Route.STAGED
        self._staging: Ring | None = None
        self._landing: Ring | None = None
        self._queue: deque[Load] = deque()
        self._upcoming: Iterator[Batch | None] = iter(())
        self.sizes = 0, 0
        self.overflowed = False
        """Whether a load found no room in a ring and took memory of its own."""

    @classmethod
    def for_owner(cls, owner: object, backend: Backend, ledger: Ledger, reader: str) -> "Streamer":
        """A streamer whose threads and memory go away with `owner`."""
        streamer = cls(backend, ledger, reader)
        weakref.finalize(owner, streamer._close_from_anywhere, os.getpid())
        return streamer

    def _close_from_anywhere(self, pid: int) -> None:
        if pid != os.getpid():
            return
        if on_worker_thread():  # The garbage collector can run there, and a thread cannot wait for itself.
            threading.Thread(target=self.close).start()
        else:
            self.close()

    def open(self, staging: int, landing: int) -> None:
        """Make the rings: one in RAM for reads, and one on the device if that has its own memory."""
        self.close()
        if staging:
            self._staging = Ring(self._ledger.on_host(self._backend, staging))
        if landing:
            self._landing = Ring(self._ledger.on_device(self._backend, landing), self._backend.mark)
        self.sizes = staging, landing

    def close(self) -> None:
        self.cancel()
        self.sizes, self.overflowed = (0, 0), False
        self._reader.stop()
        self._copier.stop()
        self._staging = self._landing = None

    def cancel(self) -> None:
        """Drop the forecast, and every load that is queued."""
        self.follow(iter(()))

    def follow(self, upcoming: Iterator[Batch | None], claimed: bool = False) -> None:
        """Take a new forecast, in which None means "no more for now". Loads that it agrees with are kept."""
        self._upcoming = upcoming
        for at in range(claimed, len(self._queue)):
            if (batch := next(upcoming, None)) is not self._queue[at].batch:
                self._drop(at, len(self._queue))
                if batch is not None:
                    self._queue.append(Load(batch))
                return

    def schedule(self, batches: Sequence[Batch]) -> None:
        """Queue exactly these, in this order. Loads that are under way for them are kept."""
        loads = {load.batch: load for load in self._queue}
        self._discard([load for load in self._queue if load.batch not in batches])
        self._queue = deque(loads.get(batch) or Load(batch) for batch in batches)

    def claim(self, batch: Batch) -> bool:
        """Put `batch` first in the queue, and make sure that it is under way. True if it was first already."""
        at = next((at for at, load in enumerate(self._queue) if load.batch is batch), None)
        if at is None:
            self._ledger.misses += 1
            self._drop(0, len(self._queue))
            self._queue.append(Load(batch))
        else:
            self._drop(0, at)
        first = self._queue[0]
        whole = self._start(first) and self._send(first)
        if not whole:  # Later loads are in the way, and have to begin again.
            later = [Load(load.batch) for load in self._queue if load is not first]
            self._drop(1, len(self._queue))
            self._start(first, force=True)
            self._send(first, force=True)
            self._queue += later
        return at == 0 and whole

    def top_up(self) -> None:
        """Start as many loads as the rings have room for."""
        queue = self._queue
        if all(load.started or self._start(load) for load in queue):
            while len(queue) < MOST_LOADS and (batch := next(self._upcoming, None)) is not None:
                queue.append(Load(batch))
                if not self._start(queue[-1]):
                    break
        for load in queue:
            if not (load.started and self._send(load)):
                break

    def receive(self) -> torch.Tensor:
        """Wait for the first load, and return its span on the device."""
        load, began = self._queue[0], time.perf_counter()
        waiting = self._journal.begin_wait(self._backend)
        try:
            for job in load.reads:
                job.wait()
            if load.copy:
                self._backend.wait_for(load.copy.wait())
        except Exception:
            self._drop(0, len(self._queue))  # What failed once may not fail again, so nothing of it is kept.
            raise
        self._queue.popleft()
        self._ledger.stall_seconds += (stall := time.perf_counter() - began)
        self._journal.end_wait(name := load.batch.name, waiting, self._backend)
        if name:
            log.debug("Swapped in %r: %d bytes, after a wait of %.2f ms.", name, load.batch.nbytes, stall * 1000)
        assert load.landing is not None
        return load.landing

    def fill(self, wanted: Sequence[tuple[Stored, torch.Tensor]]) -> None:
        """Read straight into memory that is not a ring's, and wait for it. The queue must be empty."""
        try:
            for stored, out in wanted:
                if out.device.type == "cpu":
                    self._queue.append(load := Load(Batch([], Route.RAM), started=True, landing=out))
                    watch = partial(self._journal.reading, "")
                    load.reads = self._reader.read(reads_of(stored), out, watch=watch, once=True)
                    self._ledger.bytes_read += stored.nbytes
                else:
                    self._fill_over_bus(stored, out)
            while self._queue:
                self.receive()
        finally:
            self._drop(0, len(self._queue))

    def _fill_over_bus(self, stored: Stored, out: torch.Tensor) -> None:
        step = PIECE if self.route is Route.STRAIGHT else max(min(PIECE, self.sizes[0] // 4 // PAGE * PAGE), PAGE)
        allocated = [event] if (event := self._backend.mark()) else []
        for start in range(0, stored.nbytes, step):
            part = stored.slice(start, min(step, stored.nbytes - start))
            load = Load(Batch([part], self.route))
            while not self._start(load, force=not self._queue):
                self.receive()
            self._queue.append(load)
            self._copy(load, out[start : start + part.nbytes], allocated)

    def _start(self, load: Load, force: bool = False) -> bool:
        """Begin the first hop, if there is room for it."""
        batch = load.batch
        if not load.started and batch.staged:
            taken = self._staging.take(batch.staged) if self._staging else None
            if not (taken or force):
                return False
            self.overflowed |= not taken
            data, span = load.staging = taken or (self._ledger.on_host(self._backend, batch.staged), None)
            self._read(load, data, span.after if span else ())
        load.started = True
        return True

    def _read(self, load: Load, out: torch.Tensor, after: Sequence[Event]) -> None:
        watch = partial(self._journal.reading, load.batch.name)
        load.reads += self._reader.read(load.batch.reads, out, after, watch)
        self._ledger.bytes_read += size_of(load.batch.reads)

    def _send(self, load: Load, force: bool = False) -> bool:
        """Begin the second hop, if there is room for it."""
        if load.landing is not None:
            return True
        if not self._backend.has_vram:
            load.landing = load.staging[0] if load.staging else torch.empty(0, device="cpu")
        elif self._landing and (taken := self._landing.take(load.batch.nbytes)):
            self._copy(load, taken[0], taken[1].after)
        elif force:
            self.overflowed = True
            landing = self._ledger.on_device(self._backend, load.batch.nbytes)
            self._copy(load, landing, [event] if (event := self._backend.mark()) else [])
        return load.landing is not None

    def _copy(self, load: Load, landing: torch.Tensor, after: Sequence[Event]) -> None:
        if self.route is Route.STRAIGHT:
            self._read(load, landing, after)
            self._ledger.bytes_to_device += size_of(load.batch.reads)
        work = partial(_copy, self._backend, self._journal, load.batch, load.reads, load.staging, landing, after)
        # Handing over to a thread costs more than queueing a copy, so only what would block goes there.
        at_once = self._backend.queues_copies and not load.reads
        try:
            load.copy, load.landing = Job.finished(work()) if at_once else self._copier.submit(work), landing
        except BaseException:  # A copy may be under way that no load knows of, into memory that is about to be freed.
            self._copier.stop()
            self._backend.wait_for(self._backend.copy([], ()))
            raise
        self._ledger.bytes_to_device += sum(nbytes for _, _, nbytes in load.batch.copies)

    def _drop(self, start: int, stop: int) -> None:
        if start < stop:
            self._discard(list(self._queue)[start:stop])

    def _discard(self, loads: list[Load]) -> None:
        if not loads:
            return
        self._queue = deque(load for load in self._queue if load not in loads)
        jobs = [job for load in loads for job in (load.copy, *load.reads) if job]
        for job in jobs:
            job.cancelled = True
        for job in jobs:
            job.join()
        for load in loads:
            # Its memory may be freed, and the allocator knows only the order of the computation.
            if load.copy and not self._backend.defers_copies:
                self._backend.wait_for(load.copy.result)


def _copy(
    backend: Backend,
    journal: Journal,
    batch: Batch,
    reads: list[Job],
    staging: tuple[torch.Tensor, Span | None] | None,
    landing: torch.Tensor,
    after: Sequence[Event],
) -> Event | None:
    for job in reads:
        job.wait()
    data, span = staging or (landing, None)
    pairs = [
        (landing[at : at + nbytes], data[origin : origin + nbytes] if isinstance(origin, int) else origin)
        for origin, at, nbytes in batch.copies
    ]
    with journal.copying(batch.name, batch.nbytes, backend, partial(backend.copy, [], after)):
        done = backend.copy(pairs, after)
    if span:
        span.fence = done
    return done
