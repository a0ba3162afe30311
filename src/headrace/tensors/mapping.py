"""Addresses for bytes that are not in memory.

`torch.save` and safetensors collect the address of every tensor before they write the first. They get addresses in
private mappings of files, whose pages are let go again as the writer moves on. So saving needs no memory for the model.
A write to such an address changes only this process's copy of the page, where `was_written` finds it.
"""

import bisect
import mmap
import os
import sys
import threading
import time
import weakref
from contextlib import suppress

import numpy
import torch

from headrace import torch_private
from headrace.backends import host
from headrace.tensors.file import File
from headrace.tensors.layout import window
from headrace.tensors.source import Source, Stored
from headrace.tensors.spill import Spill

SWEEP_SECONDS = 0.01
MADV_PAGEOUT = 21
"""Unlike MADV_DONTNEED, it keeps what was written."""


class _Mapping(mmap.mmap):
    """One serves many tensors, because each holds a descriptor. But no byte of it serves two."""

    file: File
    edges: list[int]
    """The starts and ends of the ranges that are taken, in order."""

    def take(self, start: int, end: int) -> bool:
        at = bisect.bisect_right(self.edges, start)
        if is_free := at % 2 == 0 and (at == len(self.edges) or end <= self.edges[at]):
            self.edges[at:at] = start, end
        return is_free and end <= len(self)


_mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()
_windows: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_lent: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
"""The windows that a writer may still be reading."""
_sweepers: list[threading.Thread] = []
_lock = threading.RLock()
if sys.platform != "win32":  # The sweeper must not be holding it when the process forks.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def map_source(source: Source, spill: Spill) -> torch.Tensor:
    """The source's bytes. Those that do not lie in one piece in a file are spilled first."""
    if not (isinstance(source, Stored) and len(source.ranges) == 1):
        source = spill.write(part.read() for _, part in source.parts())
    file, offset, nbytes = source.ranges[0]
    file.check_unchanged()
    with _lock:
        pages = next((old for old in _mappings if old.file is file and old.take(offset, offset + nbytes)), None)
        if pages is None:
            with host.raising_memory_error(file.size):  # The system counts all pages that could be written to.
                pages = _Mapping(file.fd, file.size, access=mmap.ACCESS_COPY)
            pages.file, pages.edges = file, [offset, offset + nbytes]
            _mappings.add(pages)
        data = window(torch.frombuffer(pages, dtype=torch.uint8), offset, nbytes)
        _windows.add(data.untyped_storage())
        _lent.add(data.untyped_storage())
        if sys.platform == "linux" and not any(thread.is_alive() for thread in _sweepers):
            _sweepers[:] = [threading.Thread(target=_sweep, name="headrace-sweep", daemon=True)]
            _sweepers[0].start()
    return data


def is_mapped(data: torch.Tensor) -> bool:
    return data.untyped_storage() in _windows


def was_written(mapped: torch.Tensor, source: Source) -> bool:
    """Ends the loan of an address, unless another tensor still points there."""
    differs = _differs(mapped, source)
    if not torch_private.is_shared(mapped):
        _lent.discard(mapped.untyped_storage())
    return differs


def _differs(mapped: torch.Tensor, source: Source) -> bool:
    if not _may_have_private_pages(mapped):
        return False
    for file in set(source.files()):
        file.check_unchanged()  # Touching the pages of a truncated file would end the process.
    return not all(torch.equal(part.read(), mapped[at : at + part.nbytes]) for at, part in source.parts())


def _may_have_private_pages(mapped: torch.Tensor) -> bool:
    """Linux tells, for each page, whether it is present (bit 63), swapped (62) and a file's (61)."""
    if sys.platform != "linux":  # A file of that name would be another process's, as under Wine.
        return True
    first, last = mapped.data_ptr() // mmap.PAGESIZE, (mapped.data_ptr() + len(mapped) - 1) // mmap.PAGESIZE
    try:
        flags = numpy.fromfile("/proc/self/pagemap", numpy.uint64, last + 1 - first, offset=8 * first) >> 61
    except OSError:
        return True
    return len(flags) <= last - first or bool(((flags == 0b100) | (flags == 0b010)).any())


def _sweep() -> None:
    while True:
        with _lock:
            with suppress(OSError):
                for pages in _mappings:
                    pages.madvise(MADV_PAGEOUT)
            pages = None  # type: ignore[assignment]
            if not _lent:
                return _sweepers.clear()
        time.sleep(SWEEP_SECONDS)
