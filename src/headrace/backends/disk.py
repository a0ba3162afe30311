"""Opening, reading and writing files, wherever Linux, macOS and Windows differ."""

import contextlib
import io
import os
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence

_turns: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)


def open_to_read(path: str) -> int:
    """A descriptor that does not keep others from deleting or renaming the file."""
    if sys.platform == "win32":
        from headrace.backends import windows

        return windows.open_to_read(path)
    return os.open(path, os.O_RDONLY)


def reopen_uncached(fd: int) -> int:
    """A second descriptor whose reads bypass the page cache. Not by name, which may be another file's by now."""
    if sys.platform == "win32":
        from headrace.backends import windows

        return windows.reopen_uncached(fd)
    if sys.platform == "darwin":
        import fcntl

        fcntl.fcntl(fd, fcntl.F_NOCACHE, 1)  # Both descriptors get it. Unlike O_DIRECT, it takes unaligned reads too.
        return os.dup(fd)
    return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)


def read_at(fd: int, buffers: Sequence[memoryview], offset: int) -> int:
    """Fill the buffers in turn, from any thread. Returns the number of bytes, which may be short."""
    if hasattr(os, "preadv"):
        return os.preadv(fd, buffers, offset)
    total = 0
    with _positioned(fd, offset, "r") as file:
        for buffer in buffers:
            total += (count := file.readinto(buffer) or 0)
            if count < len(buffer):
                break
    return total


def is_cached(fd: int, offset: int) -> bool:
    """Whether the page cache has this byte. Only Linux tells, and only there would a direct read pass it by."""
    with contextlib.suppress(AttributeError, OSError):
        return os.preadv(fd, [bytearray(1)], offset, os.RWF_NOWAIT) == 1  # type: ignore[attr-defined]
    return False


def write_at(fd: int, data: memoryview, offset: int) -> int:
    if hasattr(os, "pwrite"):
        return os.pwrite(fd, data, offset)
    with _positioned(fd, offset, "w") as file:
        return file.write(data)


def write_sparse(path: os.PathLike[str], start: bytes, hole: int) -> None:
    """A file that begins with `start`, and goes on with that many zeros, which take no room."""
    with open(path, "wb") as file:
        file.write(start)
    if sys.platform == "win32":
        subprocess.run(["fsutil", "sparse", "setflag", path], check=True, capture_output=True)
    if hole:
        with open(path, "r+b") as file:
            file.seek(len(start) + hole - 1)  # On Windows, `truncate` would write the zeros.
            file.write(b"\0")


@contextlib.contextmanager
def _positioned(fd: int, offset: int, mode: str) -> Iterator[io.FileIO]:
    """The lock costs nothing: Windows runs the calls on one handle in turn anyway."""
    with _turns[fd], io.FileIO(fd, mode, closefd=False) as file:
        file.seek(offset)
        yield file
