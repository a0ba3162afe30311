"""Private files for bytes that fit no budget and are in no checkpoint."""

import os
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path

import platformdirs
import torch

from headrace.backends import disk
from headrace.errors import HeadraceError
from headrace.tensors.file import File, Range
from headrace.tensors.layout import as_memory, whole_pages
from headrace.tensors.source import PART, Stored

SEGMENT = 32 << 20


class _Segment(File):
    """A file that the system frees when it is closed, also after a kill. Only ever appended to.

    It has no name, or on Windows one that goes away with its last handle.
    """

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.fd = self._own(disk.open_temporary(folder))
        self.name = f"the spill file in {folder}"
        self.size = 0

    def check_unchanged(self) -> None:
        pass


class Spill:
    """Writes to a series of segments. Each goes away with the last source that points into it."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = Path(folder).expanduser() if folder else platformdirs.user_cache_path("headrace")
        self.bytes_written = 0
        self._segments: weakref.WeakSet[_Segment] = weakref.WeakSet()
        self._open: dict[tuple[int, int], weakref.ref[_Segment]] = {}

    def write(self, parts: Iterable[torch.Tensor], misalignment: int = 0) -> Stored:
        """Store runs of bytes, from any device, one after the other."""
        writer = os.getpid(), threading.get_ident()  # Each thread, and each forked child, has a segment of its own.
        try:
            segment = self._take_segment(writer)
            start = end = whole_pages(segment.size) + misalignment
            for piece in (piece for part in parts for piece in part.split(PART)):
                memory = as_memory(piece.cpu())
                while memory:
                    count = disk.write_at(segment.fd, memory, end)
                    memory, end = memory[count:], end + count
        except OSError as error:
            raise HeadraceError(
                f"Cannot write weights to {self.folder} ({error.strerror}). "
                "Free some space there, set spill_dir to another disk, or raise the ram budget."
            ) from error
        segment.size, self._open[writer] = end, weakref.ref(segment)
        self.bytes_written += end - start
        return Stored([Range(segment, start, end - start)], misalignment)

    def _take_segment(self, writer: tuple[int, int]) -> _Segment:
        """It is nobody else's until it is put back. Making the parts of one write may call for another."""
        segment = self._open.pop(writer)() if writer in self._open else None
        # Segments grow with what is stored, so that the number of descriptors stays small.
        if segment is None or segment.size >= max(SEGMENT, sum(segment.size for segment in self._segments) // 16):
            segment = _Segment(self.folder)
            self._segments.add(segment)
        return segment
