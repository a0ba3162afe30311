"""The machine's counters, page cache and bandwidths, on Linux. Nothing here uses headrace."""

import errno
import mmap
import os
import random
import resource
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks import gpu

MIB = 2**20
HUGE_PAGE = 2 * MIB
# Weights must stay until they are used. Overwriting one small buffer would measure the CPU's cache instead.
LANDING_BYTES = 256 * MIB
DISK_SETTINGS = ((4 * MIB, 8), (16 * MIB, 2), (16 * MIB, 8), (32 * MIB, 4))  # Bytes in a piece, threads.


def clock(device: str) -> float:
    """The time once the model's stream is idle. Other streams are left running, as they are between real passes."""
    if device != "cpu":
        gpu.api().current_stream().synchronize()
    return time.perf_counter()


def start_driver(device: str) -> None:
    """A GPU's driver and cuBLAS count as imports."""
    if device != "cpu":
        square = torch.ones(64, 64, dtype=torch.bfloat16, device=gpu.device())
        (square @ square).cpu()


def bytes_read() -> int:
    """What this process has fetched from storage (`read_bytes`), which leaves out hits in the page cache."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def peak_ram() -> int:
    """The most this process has had resident. `ru_maxrss` comes second, as a child inherits its parent's."""
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def nearly_all_free_ram() -> int:
    """As a workload's `free`, this rehearses the holding of RAM and takes little."""
    return psutil.virtual_memory().available - 128 * MIB


def drop_cache(files: Iterable[Path]) -> None:
    """Evicts the files from the page cache, except the pages that some process has mapped."""
    for path in files:
        with path.open("rb") as file:
            os.fdatasync(file)  # Dirty pages would stay.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def copy_to(device: str, tensor: torch.Tensor) -> torch.Tensor:
    """A copy in the device's fastest memory, so that an offloader cannot beat the plain model by its page size."""
    if device != "cpu" or tensor.nbytes < HUGE_PAGE:
        return tensor.to(device, copy=True)
    return torch.from_numpy(_huge_pages(tensor.nbytes)).view(tensor.dtype).view(tensor.shape).copy_(tensor)


def disk_rates(
    files: Sequence[Path], settings: Iterable[tuple[int, int]] = DISK_SETTINGS, nbytes: int = 2048 * MIB
) -> Iterator[tuple[str, float]]:
    """Bytes a second for each setting. Each reads a random stretch, so that a cache below the kernel gains little."""
    for piece, threads in settings:
        (path,) = random.choices(files, weights=[file.stat().st_size for file in files])
        pieces = path.stat().st_size // piece
        count = min(pieces, nbytes // piece)
        first = random.randint(0, pieces - count)
        descriptor, kind = _open_uncached(path)
        try:
            seconds = _time_reads(descriptor, range(first * piece, (first + count) * piece, piece), threads)
        finally:
            os.close(descriptor)
        yield f"{kind}, {piece // MIB} MiB pieces, {threads} threads", count * piece / seconds


def fresh_memory_rate(nbytes: int) -> float:
    """Bytes a second at which the system hands out pages. A virtual machine may have to get them from its host."""
    start = time.perf_counter()
    torch.from_numpy(_huge_pages(nbytes))[:: mmap.PAGESIZE].zero_()
    return nbytes / (time.perf_counter() - start)


def beside_reads(work: Callable[[], object], files: Sequence[Path], nbytes: int) -> float:
    """The seconds for `work` and for direct reads of `nbytes` at the same time, with neither waiting for the other."""
    path, piece = max(files, key=lambda file: file.stat().st_size), 4 * MIB
    descriptor, _ = _open_uncached(path)
    try:
        return _time_reads(descriptor, range(0, min(nbytes, path.stat().st_size) // piece * piece, piece), 2, work)
    finally:
        os.close(descriptor)


def bus_rates(copies: int = 8) -> Iterator[tuple[str, float]]:
    """Bytes a second from pinned memory to the GPU."""
    device, nbytes = gpu.device(), MIB if gpu.is_simulated() else 512 * MIB
    source = torch.ones(nbytes, dtype=torch.uint8).pin_memory()
    target = source.to(device)
    start = clock(device)
    for _ in range(copies):
        target.copy_(source, non_blocking=True)
    yield f"pinned, {nbytes // MIB} MiB copies", copies * nbytes / (clock(device) - start)


def _open_uncached(path: Path) -> tuple[int, str]:
    try:
        return os.open(path, os.O_RDONLY | os.O_DIRECT), "direct"
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    drop_cache([path])
    return os.open(path, os.O_RDONLY), "buffered, as direct reads are refused"


def _time_reads(descriptor: int, offsets: range, threads: int, work: Callable[[], object] = lambda: None) -> float:
    buffers = _huge_pages(LANDING_BYTES).reshape(-1, offsets.step)
    buffers.fill(1)  # Page faults stay off the clock.

    def read(thread: int) -> None:
        for index in range(thread, len(offsets), threads):
            if os.preadv(descriptor, [buffers[index % len(buffers)]], offsets[index]) != offsets.step:
                raise OSError("A short read would overstate the bandwidth.")

    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        reads = pool.map(read, range(threads))
        work()
        list(reads)
        return time.perf_counter() - start


def _huge_pages(nbytes: int) -> np.ndarray:
    region = mmap.mmap(-1, nbytes + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = np.frombuffer(region, np.uint8)
    start = -memory.ctypes.data % HUGE_PAGE
    return memory[start : start + nbytes]
