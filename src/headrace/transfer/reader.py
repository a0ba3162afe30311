"""Reads file ranges into memory on background threads, past the page cache where the file system allows it."""

import errno
import math
import os
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise

import numpy
import torch

from headrace.backends import Event, disk, host
from headrace.errors import CheckpointError
from headrace.tensors.file import File, Range
from headrace.tensors.layout import CPU, PAGE, as_memory, whole_pages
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
        self._chance = random.Random()

    def read(
        self,
        piece: Range,
        out: torch.Tensor,
        at: int,
        after: Sequence[Event] = (),
        watch: Watch = nullcontext,
        once: bool = False,
    ) -> list[Job]:
        """Start reading to `out[at:]`, once `after` have passed. No byte around the range is touched.

        It is quickest when the address and the file offset are equally far into a page. If `out` is on a GPU, the
        bytes go there by GPUDirect Storage. `once` is for bytes that are waited for, and not read on every pass.
        """
        file, start, nbytes = piece
        end = start + nbytes
        count = -(-nbytes // (PIECE + PIECE // 8))  # Even pieces, so that no thread's turn goes to a scrap.
        cuts = [start, *((start + nbytes * part // count) // PAGE * PAGE for part in range(1, count)), end]
        parts = ((a, out[at + a - start : at + b - start]) for a, b in pairwise(cuts))
        return [self._workers.submit(partial(self._read, file, a, part, after, watch, once)) for a, part in parts]

    def stop(self) -> None:
        self._workers.stop()

    def _read(
        self, file: File, offset: int, out: torch.Tensor, after: Sequence[Event], watch: Watch, once: bool
    ) -> None:
        for event in after:
            event.synchronize()
        with watch(len(out)):
            if out.device != CPU:
                gds.read(file, offset, out)
            elif self._is_quicker_from_cache(file, offset, len(out), once):
                file.read_into(as_memory(out), offset)
            else:
                began = time.perf_counter()
                if self._mode == "buffered" or not self._read_direct(file, offset, out):
                    file.read_into(as_memory(out), offset)
                if not once:  # Fresh memory takes time of its own.
                    self._speed.add(len(out), time.perf_counter() - began)
        file.check_unchanged()

    def _is_quicker_from_cache(self, file: File, offset: int, nbytes: int, once: bool) -> bool:
        is_slow = self._speed.is_below(SLOWER_THAN_RAM) and self._speed.is_recent
        if self._mode in ("buffered", "direct") or not (once or is_slow):
            return False
        # Asking for a page fetches it, so different ones are asked for each time.
        return all(disk.is_cached(file.fd, offset + self._chance.randrange(nbytes)) for _ in range(2))

    def _read_direct(self, file: File, offset: int, out: torch.Tensor) -> bool:
        """False if the file system refuses, or if a read came back short."""
        if (fd := file.direct_fd) is not None:
            if not hasattr(self._local, "bounce"):
                self._local.bounce = memoryview(host.map_pages(BOUNCE))
            read = _read_in_place if (out.data_ptr() - offset) % PAGE == 0 else _read_bounced
            try:
                return read(fd, offset, as_memory(out), self._local.bounce)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise file.read_error(error) from error
                file.direct_fd = None
        if self._mode == "direct":
            raise CheckpointError(f"{file.name}: this file system refuses direct reads. Use reader='auto'.")
        return False


def _read_in_place(fd: int, offset: int, out: memoryview, bounce: memoryview) -> bool:
    """Whole pages land where they belong. The part pages at both ends go through the bounce buffer."""
    skip = offset % PAGE
    head = min(-offset % PAGE, len(out))
    tail = (len(out) - head) % PAGE
    buffers = [bounce[: PAGE if head else 0], out[head : len(out) - tail], bounce[PAGE : 2 * PAGE if tail else 0]]
    if disk.read_at(fd, [each for each in buffers if each], offset - skip) < skip + len(out):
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
