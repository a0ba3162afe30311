"""Reads file ranges into memory on background threads, past the page cache where the file system allows it."""

import errno
import math
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain, pairwise, starmap

import numpy
import torch

from headrace.backends import Event, disk, host
from headrace.errors import CheckpointError
from headrace.tensors.file import Range
from headrace.tensors.layout import PAGE, as_memory, whole_pages
from headrace.tensors.source import Stored
from headrace.transfer import gds
from headrace.transfer.workers import Job, Workers

PIECE = 16 << 20
BOUNCE = 2 << 20
THREADS = 2 if (os.cpu_count() or 1) <= 4 else 4
SMALLEST_TIMED = 1 << 20
"""A smaller read tells only of the disk's latency."""
TIMING_SHARE = 0.02
"""Of the time, for seeing whether a disk that is being spared is still slow."""
SLOWER_THAN_RAM = 2e9
"""In bytes a second, for one thread. From a disk that is slower, the page cache's copy is worth the CPU's time."""

Read = tuple[Range, int]
"""A range, and the offset in memory at which it lands."""
Watch = Callable[[int], AbstractContextManager[object]]
"""Is given the size of a read, and is open for as long as that takes."""


class Speedometer:
    """The best of one thread's latest reads from the disk. Much else can make a read slow, and nothing fast."""

    def __init__(self) -> None:
        self._speeds = deque([math.inf], maxlen=4)
        self._next_due = 0.0

    def add(self, nbytes: int, seconds: float) -> None:
        if nbytes >= SMALLEST_TIMED:
            self._speeds.append(nbytes / max(seconds, 1e-9))
            self._next_due = time.perf_counter() + seconds / TIMING_SHARE

    def is_below(self, bytes_a_second: float) -> bool:
        return max(self._speeds.copy()) < bytes_a_second

    @property
    def is_recent(self) -> bool:
        return time.perf_counter() < self._next_due


class Reader:
    def __init__(self, mode: str, speed: Speedometer | None = None) -> None:
        self._mode, self._speed = mode, speed or Speedometer()
        self._workers = Workers("read", THREADS)
        self._local = threading.local()
        self._rng = random.Random()

    def read(
        self,
        reads: Sequence[Read],
        out: torch.Tensor,
        after: Sequence[Event] = (),
        watch: Watch = nullcontext,
        once: bool = False,
    ) -> list[Job]:
        """Start reading each range to its offset in `out`, once `after` have passed. No other byte is touched.

        It is quickest when the address and the file offset are equally far into a page. If `out` is on a GPU, the
        bytes go there by GPUDirect Storage. `once` is for bytes that are waited for, and not read on every pass.
        """
        return list(map(self._workers.submit, self.tasks(reads, out, after, watch, once)))

    def tasks(
        self,
        reads: Sequence[Read],
        out: torch.Tensor,
        after: Sequence[Event] = (),
        watch: Watch = nullcontext,
        once: bool = False,
    ) -> Iterator[Callable[[], None]]:
        """The parts of `read`, for any threads to call."""
        return (partial(self._read, group, out, after, watch, once) for group in groups_of(reads))

    def stop(self) -> None:
        self._workers.stop()

    def _read(self, reads: list[Read], out: torch.Tensor, after: Sequence[Event], watch: Watch, once: bool) -> None:
        """The ranges are all in one file."""
        file, nbytes = reads[0][0].file, size_of(reads)
        for event in after:
            event.synchronize()
        with watch(nbytes):
            if not out.is_cpu:
                for piece, at in reads:
                    gds.read(file, piece.offset, out[at : at + piece.nbytes])
            elif self._is_quicker_from_cache(reads[0][0], once):
                _read_buffered(reads, out)
            else:
                began = time.perf_counter()
                if self._mode == "buffered" or not self._read_direct(reads, out):
                    _read_buffered(reads, out)
                if not once:  # Fresh memory takes time of its own.
                    self._speed.add(nbytes, time.perf_counter() - began)
        file.check_unchanged()

    def _is_quicker_from_cache(self, piece: Range, once: bool) -> bool:
        is_slow = self._speed.is_below(SLOWER_THAN_RAM) and self._speed.is_recent
        if self._mode in ("buffered", "direct") or not (once or is_slow):
            return False
        # Asking for a page fetches it, so different ones are asked for each time.
        return all(disk.is_cached(piece.file.fd, piece.offset + self._rng.randrange(piece.nbytes)) for _ in range(2))

    def _read_direct(self, reads: list[Read], out: torch.Tensor) -> bool:
        """False if the file system refuses, or if a read came back short."""
        if not hasattr(self._local, "bounce"):
            self._local.bounce = memoryview(host.map_pages(BOUNCE))
        file, memory, address = reads[0][0].file, as_memory(out), out.data_ptr()

        def read_one(fd: int, piece: Range, at: int) -> bool:
            read = _read_in_place if (address + at - piece.offset) % PAGE == 0 else _read_bounced
            return read(fd, piece.offset, memory[at : at + piece.nbytes], self._local.bounce)

        try:
            with file.direct() as fd:
                if fd is not None:
                    return all(read_one(fd, *read) for read in reads)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise file.read_error(error) from error
            file.refuses_direct = True
        if self._mode == "direct":
            raise CheckpointError(f"{file.name}: this file system refuses direct reads. Use reader='auto'.")
        return False


def reads_of(stored: Stored) -> list[Read]:
    return list(zip(stored.ranges, stored.starts, strict=False))


def size_of(reads: Sequence[Read]) -> int:
    return sum(piece.nbytes for piece, _ in reads)


def groups_of(reads: Sequence[Read]) -> Iterator[list[Read]]:
    """One thread's turn each: long ranges are cut, and short ones of one file go together."""
    share = min(size_of(reads) // THREADS, PIECE)
    group: list[Read] = []
    size = 0
    for piece, at in chain.from_iterable(starmap(_cut, reads)):
        if group and (size + piece.nbytes // 2 > share or piece.file is not group[0][0].file):
            yield group
            group, size = [], 0
        group.append((piece, at))
        size += piece.nbytes
    if group:
        yield group


def _cut(piece: Range, at: int) -> list[Read]:
    file, start, nbytes = piece
    count = -(-nbytes // (PIECE + PIECE // 8))  # Even pieces, so that no thread's turn goes to a scrap.
    if count == 1:
        return [(piece, at)]
    cuts = [start, *((start + nbytes * part // count) // PAGE * PAGE for part in range(1, count)), start + nbytes]
    return [(Range(file, low, high - low), at + low - start) for low, high in pairwise(cuts) if high > low]


def _read_buffered(reads: Sequence[Read], out: torch.Tensor) -> None:
    memory = as_memory(out)
    for (file, offset, nbytes), at in reads:
        file.read_into(memory[at : at + nbytes], offset)


def _read_in_place(fd: int, offset: int, out: memoryview, bounce: memoryview) -> bool:
    """Whole pages land where they belong. The part pages at both ends go through the bounce buffer."""
    skip = offset % PAGE
    head = min(-offset % PAGE, len(out))
    tail = (len(out) - head) % PAGE
    buffers = [bounce[: PAGE if head else 0], out[head : len(out) - tail], bounce[PAGE : 2 * PAGE if tail else 0]]
    if disk.read_at(fd, [buffer for buffer in buffers if buffer], offset - skip) < skip + len(out):
        return False
    out[:head] = bounce[skip : skip + head]
    out[len(out) - tail :] = bounce[PAGE : PAGE + tail]
    return True


def _read_bounced(fd: int, offset: int, out: memoryview, bounce: memoryview) -> bool:
    while out:
        skip = offset % PAGE
        count = min(len(out), len(bounce) - skip)
        if disk.read_at(fd, [bounce[: whole_pages(skip + count)]], offset - skip) < skip + count:
            return False
        numpy.copyto(numpy.asarray(out[:count]), numpy.asarray(bounce[skip : skip + count]))  # Lets go of the GIL.
        out, offset = out[count:], offset + count
    return True
