"""Addresses for bytes that are not in memory.

`torch.save` and safetensors collect the address of every tensor before they write the first. They get addresses in
mappings of files, whose pages are let go again as the writer moves on. So saving needs no memory for the model.
"""

import mmap
import threading
import time
import weakref

import torch

from headrace.tensors.file import File
from headrace.tensors.layout import window
from headrace.tensors.source import Source, Stored
from headrace.tensors.spill import Spill

SWEEP_SECONDS = 0.01

_mappings: weakref.WeakValueDictionary[tuple[File, int], mmap.mmap] = weakref.WeakValueDictionary()
_sweepers: list[threading.Thread] = []


def map_source(source: Source, spill: Spill) -> torch.Tensor:
    """The source's bytes, for reading. Bytes that do not lie in one piece in a file are spilled first."""
    if not (isinstance(source, Stored) and len(source.ranges) == 1):
        source = spill.write(part.read() for _, part in source.parts())
    file, offset, nbytes = source.ranges[0]
    file.check_unchanged()
    pages = _mappings.get((file, file.size))  # One for each file, because each holds a descriptor.
    if pages is None:
        pages = _mappings[file, file.size] = mmap.mmap(file.fd, file.size, access=mmap.ACCESS_COPY)
    if hasattr(mmap, "MADV_DONTNEED") and not any(thread.is_alive() for thread in _sweepers):
        _sweepers[:] = [threading.Thread(target=_sweep, name="headrace-sweep", daemon=True)]
        _sweepers[0].start()
    return window(torch.frombuffer(pages, dtype=torch.uint8), offset, nbytes)


def _sweep() -> None:
    while _mappings:
        for reference in _mappings.valuerefs():
            if (pages := reference()) is not None:
                pages.madvise(mmap.MADV_DONTNEED)
            del pages
        time.sleep(SWEEP_SECONDS)
