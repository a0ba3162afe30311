"""RAM: page-aligned allocations, and how much is free."""

import contextlib
import ctypes
import errno
import math
import mmap
import os
import platform
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import psutil
import torch

HUGE_PAGE = 2 << 20
WINDOWS_SHORTAGES = 1450, 1455
"""ERROR_NO_SYSTEM_RESOURCES and ERROR_COMMITMENT_LIMIT ("the paging file is too small")."""
MOST_READINGS = 8

Reading = TypeVar("Reading")


@contextlib.contextmanager
def raising_memory_error(nbytes: int) -> Iterator[None]:
    """`mmap` reports a lack of memory as an `OSError`. The engine evicts weights and retries on a `MemoryError`."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.ENOMEM and getattr(error, "winerror", None) not in WINDOWS_SHORTAGES:
            raise
        raise MemoryError(f"Tried to allocate {nbytes} bytes of RAM: {error.strerror}") from error


def map_pages(nbytes: int, populate: bool = False) -> mmap.mmap:
    """Fresh memory, in huge pages where the system has them, that goes back to the system when dropped.

    The system counts a page as free until it is written to. So what is not about to be filled should be populated.
    """
    # Copy-on-write keeps the pages private after a fork. Windows has no fork, and would copy each page once.
    with raising_memory_error(nbytes):
        pages = mmap.mmap(-1, nbytes, access=mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY)
    if nbytes >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    if populate:
        touch(as_tensor(pages))
    return pages


def touch(data: torch.Tensor) -> None:
    """Have the system give these fresh bytes their pages now."""
    data[:: mmap.PAGESIZE].zero_()


class Unwritten:
    """Fresh memory that is about to be written to. Until it is, or this object is gone, it does not count as free."""

    total = 0

    def __init__(self, nbytes: int) -> None:
        self._nbytes = 0
        self.write(-nbytes)

    def __del__(self) -> None:
        self.write(self._nbytes)

    def write(self, nbytes: int) -> None:
        self._nbytes -= nbytes
        type(self).total -= nbytes

    @classmethod
    def beside(cls, ask_system: Callable[[], Reading]) -> tuple[int, Reading]:
        """The total, and the system's answer, of one moment. Pages written between the two would count twice."""
        for _ in range(MOST_READINGS):
            total, reading = cls.total, ask_system()
            if total == cls.total:
                break
        return total, reading


def as_tensor(pages: mmap.mmap, misalignment: int = 0) -> torch.Tensor:
    return torch.frombuffer(pages, dtype=torch.uint8, offset=misalignment)


def trim_heap() -> None:
    """glibc keeps freed memory for itself while a small allocation lies above it."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def has_wddm() -> bool:
    """Whether GPUs are behind Windows' display driver model, as they also are in WSL."""
    return sys.platform == "win32" or "microsoft" in platform.release().lower()


def resident() -> int:
    """This process's RAM, by the kernel's count, and what is about to be added to that."""
    unwritten, info = Unwritten.beside(psutil.Process().memory_info)
    return unwritten + info.rss


def most_pinned() -> float:
    """Windows lets a driver pin about half of RAM, and CUDA needs some of that for itself."""
    return 0.4 * psutil.virtual_memory().total if sys.platform == "win32" else math.inf


def memory(root: Path = Path("/")) -> tuple[int, int]:
    """Free and total RAM, within every cgroup limit above this process."""
    unwritten, system = Unwritten.beside(psutil.virtual_memory)
    free, total = system.available, system.total
    for limit, used in _cgroup_limits(root):
        free, total = min(free, max(limit - used, 0)), min(total, limit)
    return max(free - unwritten, 0), total


def local_ranks() -> int:
    """How many processes of this job share the host, as torchrun tells."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def held_by_other_ranks(own: int) -> int:
    """The RAM that their weights take, given that ours take `own`, and that ranks are otherwise alike."""

    def private(process: psutil.Process) -> int:
        with contextlib.suppress(psutil.Error):
            return (info := process.memory_info()).rss - getattr(info, "shared", 0)
        return 0

    this = psutil.Process()
    parent, besides = this.parent(), sum(Unwritten.beside(lambda: private(this))) - own
    others = [child for child in (parent.children() if parent else []) if child != this]
    return sum(sorted(max(private(other) - besides, 0) for other in others)[1 - local_ranks() :])


# Mount point, limit, usage, and the lines of memory.stat that count page cache, which gives way when asked.
_V2 = ("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file"))
_V1 = (
    "sys/fs/cgroup/memory",
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
)


def _cgroup_limits(root: Path) -> Iterator[tuple[int, int]]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_files, usage_file, cache_keys = _V1 if controllers else _V2
        path = Path(group.lstrip("/"))
        # In a container the mount point itself is the group, and the deeper folders do not exist.
        for folder in (root / mount / part for part in (path, *path.parents)):
            limits = [int(text) for name in limit_files if (text := _text(folder / name)).isdigit()]
            if limits:
                stat = dict(row.split() for row in _text(folder / "memory.stat").splitlines())
                cache = sum(int(stat.get(key, 0)) for key in cache_keys)
                yield min(limits), max(int(_text(folder / usage_file) or 0) - cache, 0)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
