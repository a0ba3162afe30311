"""Measures the disk, the bus and memory, through the engine's own reader and backend."""

import math
import os
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from headrace.backends import Backend, disk, host
from headrace.tensors.file import File, Range
from headrace.tensors.layout import PAGE
from headrace.transfer.reader import Reader

STRETCH = 128 << 20
SECONDS = 0.3


def disk_speed(files: Sequence[File], reader_mode: str = "auto") -> float:
    """Bytes a second, over random stretches of these files, so that a cache below the kernel gains little."""
    sizes = [file.size for file in files]
    buffer = host.as_tensor(host.map_pages(min(STRETCH, max(sizes)))).zero_()  # Page faults stay off the clock.
    reader, rng = Reader(reader_mode), random.Random()
    nbytes, began = 0, time.perf_counter()
    try:
        while not nbytes or (nbytes < sum(sizes) and time.perf_counter() - began < SECONDS):
            (file,) = rng.choices(files, sizes)
            size = min(file.size, len(buffer))
            stretch = Range(file, rng.randint(0, file.size - size) // PAGE * PAGE, size)
            for job in reader.read([(stretch, 0)], buffer):
                job.wait()
            nbytes += size
        return nbytes / (time.perf_counter() - began)
    finally:
        reader.stop()


def allows_direct_reads(file: File) -> bool:
    with file.direct() as fd:
        return fd is not None


@contextmanager
def files_to_time(path: Path) -> Iterator[list[File]]:
    """The big files at `path`, or else one that is written there for the purpose."""
    below = (file for file in path.glob("*/*") if not os.path.ismount(file.parent))
    near = [file for file in (path, *path.glob("*"), *below) if os.path.isfile(file) and os.access(file, os.R_OK)]
    if big := [file for file in near if file.stat().st_size >= STRETCH]:
        yield [File(file) for file in big[:16]]
        return
    with disk.temporary_folder(path if path.is_dir() else path.parent) as folder:
        with open(probe := Path(folder, "probe"), "wb") as file:
            file.writelines([os.urandom(1 << 20)] * (STRETCH >> 20))
            file.flush()
            os.fsync(file.fileno())
        files = [File(probe)]
        try:
            yield files
        finally:
            files.clear()  # Windows does not remove a folder with an open file in it.


def bus_speed(backend: Backend) -> float:
    """Bytes a second from RAM to the device: the best of a few copies."""
    size = max(min(STRETCH, backend.memory()[0] // 4), PAGE)
    source, target, best = backend.allocate_host(size).zero_(), backend.allocate(size), math.inf
    for _ in range(3):
        after, began = [event] if (event := backend.mark()) else [], time.perf_counter()
        backend.wait_for(done := backend.copy([(target, source)], after))
        if done:
            done.synchronize()
        best = min(best, time.perf_counter() - began)
    return size / best


def memory_speed(backend: Backend) -> float:
    """Bytes a second that the device reads from its own memory: the best of a few sums."""
    size = max(min(STRETCH, backend.memory()[0] // 4) // PAGE * PAGE, PAGE)
    values, best = backend.allocate(size).zero_().view(torch.float32), math.inf
    for _ in range(4):
        began = time.perf_counter()
        values.sum().item()
        best = min(best, time.perf_counter() - began)
    return size / best
