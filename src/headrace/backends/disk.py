"""Opening, reading and writing files, wherever Linux, macOS and Windows differ."""

import contextlib
import io
import os
import secrets
import shutil
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence

MOST_AT_ONCE = 1 << 30
"""The bytes in one read. macOS refuses one of 2 GiB or more."""

_turns: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)


def open_to_read(path: str) -> int:
    """A descriptor that does not keep others from deleting or renaming the file."""
    if sys.platform == "win32":
        from headrace.backends import windows

        return windows.open_to_read(path)
    return os.open(path, os.O_RDONLY)


def allow_more_after(fd: int) -> None:
    """Call for a descriptor that stays open, so that as many again are left for the rest of the program.

    macOS starts a process with room for 256, and a checkpoint can have more shards than that.
    """
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < 2 * fd:
            with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit.
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(4 * fd, hard) if hard > 0 else 4 * fd, hard))


def open_temporary(folder: str | os.PathLike[str]) -> int:
    """A new file for reading and writing, which the system frees when it is closed, also after a kill."""
    if sys.platform == "win32":
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_BINARY | os.O_NOINHERIT | os.O_TEMPORARY
        return os.open(_unused_name(folder), flags)
    with tempfile.TemporaryFile(dir=folder, prefix="headrace-") as file:
        return os.dup(file.fileno())


@contextlib.contextmanager
def temporary_folder(parent: str | os.PathLike[str]) -> Iterator[str]:
    # On Windows, a file that is moved out of a private folder would stay private, whatever its new folder allows.
    os.mkdir(folder := _unused_name(parent), 0o777 if sys.platform == "win32" else 0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _unused_name(folder: str | os.PathLike[str]) -> str:
    """On Windows, `tempfile` takes a folder's refusal for a name that is in use, and tries others for hours."""
    return os.path.join(folder, f".headrace-{secrets.token_hex(8)}")


@contextlib.contextmanager
def moving_aside(path: str) -> Iterator[str]:
    """Frees a file's name, and gives the hidden one that it has now. If the block fails, the file is put back."""
    os.rename(path, aside := _unused_name(os.path.dirname(path)))
    try:
        yield aside
    except BaseException:
        os.replace(aside, path)
        raise


def remove_open_file(path: str) -> int | None:
    """On Windows the name lasts until the descriptor that is returned has been closed, and all others too.

    `os.unlink` may refuse a file that is mapped, and would leave one that `reopen_uncached` cannot open.
    """
    if sys.platform == "win32":
        return os.open(path, os.O_RDONLY | os.O_NOINHERIT | os.O_TEMPORARY)
    os.unlink(path)
    return None


def reopen_uncached(fd: int) -> int:
    """A second descriptor whose reads bypass the page cache. Not by name, which may be another file's by now."""
    if sys.platform == "win32":
        from headrace.backends import windows

        if os.path.sameopenfile(fd, second := windows.reopen_uncached(fd)):
            return second
        os.close(second)  # Wine goes by the name that the file had at first.
        raise FileNotFoundError("another file has taken its name")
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
        if sys.platform == "win32":
            from headrace.backends import windows

            windows.make_sparse(file.fileno())
        file.write(start)
        if hole:
            file.seek(len(start) + hole - 1)  # On Windows, `truncate` would write the zeros.
            file.write(b"\0")


@contextlib.contextmanager
def _positioned(fd: int, offset: int, mode: str) -> Iterator[io.FileIO]:
    """The lock costs nothing: Windows runs the calls on one handle in turn anyway."""
    with _turns[fd], io.FileIO(fd, mode, closefd=False) as file:
        file.seek(offset)
        yield file
