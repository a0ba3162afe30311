"""An open, read-only file of weights, and ranges of it."""

import errno
import os
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from headrace.backends import disk
from headrace.errors import CheckpointError
from headrace.tensors import overwrite


class File:
    """Stays open while anything refers to it, so a file that is deleted or replaced keeps giving its old bytes."""

    refuses_direct = False
    """Whether a read past the page cache has failed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        try:
            if not stat.S_ISREG(os.stat(path).st_mode):
                raise CheckpointError(f"{self.name}: not a regular file.")
            self.fd = self._own(disk.open_to_read(self.name))
        except OSError as error:
            raise CheckpointError(f"{self.name}: cannot be opened ({error.strerror}).") from error
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]
        overwrite.guard(self, os.fstat(self.fd))

    @property
    def has_name(self) -> bool:
        return os.fstat(self.fd).st_nlink > 0

    def _own(self, fd: int) -> int:
        weakref.finalize(self, os.close, fd).atexit = False  # At exit a reader thread may still be using it.
        disk.allow_more_after(fd)
        return fd

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.fd)
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def direct(self) -> Iterator[int | None]:
        """A descriptor that bypasses the page cache, or None where the system refuses one.

        It is opened anew each time, so that a checkpoint of hundreds of shards takes one descriptor for each.
        """
        fd = None
        with suppress(OSError):
            fd = None if self.refuses_direct else disk.reopen_uncached(self.fd)
        try:
            yield fd
        finally:
            if fd is not None:
                os.close(fd)

    def check_unchanged(self) -> None:
        """Call after reading: a writer changes the time stamp before it changes the bytes."""
        if self._current_stamp() != self._stamp:
            raise CheckpointError(f"{self.name}: the file was changed while the model was using it. Load it again.")

    def read_error(self, error: OSError) -> CheckpointError:
        return CheckpointError(f"{self.name}: reading failed ({error.strerror or error}).")

    def read_into(self, out: memoryview, offset: int) -> None:
        """Fill `out` through the page cache."""
        try:
            while out:
                count = disk.read_at(self.fd, [out[: disk.MOST_AT_ONCE]], offset)
                if not count:
                    self.check_unchanged()
                    raise OSError(errno.EIO, "the file ends too early")
                out, offset = out[count:], offset + count
        except OSError as error:
            raise self.read_error(error) from error

    def read(self, offset: int, nbytes: int) -> bytearray:
        out = bytearray(nbytes)
        self.read_into(memoryview(out), offset)
        return out


class Range(NamedTuple):
    file: File
    offset: int
    nbytes: int


class Entry(NamedTuple):
    """One tensor as a header describes it: row-major, in one range. `dtype` is torch's name for it."""

    dtype: str
    shape: tuple[int, ...]
    range: Range
