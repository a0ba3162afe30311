"""Keeps this process from destroying a checkpoint that is in use by saving over it.

A writer empties its destination before it asks for the first weight. So the new bytes go to a new file under the same
name, and the old ones stay readable through the descriptor that the model has.
"""

import importlib.util
import io
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, partial
from typing import Any

from headrace import torch_private
from headrace.backends import disk

_PATH = str | bytes | os.PathLike
_NEVER_OPENED = 1_000_000_000
"""The time stamp of the empty file that takes a name, until a writer's open changes it."""

_lock = threading.RLock()
_in_use: weakref.WeakKeyDictionary[object, os.stat_result] = weakref.WeakKeyDictionary()
_undo: list[Callable[[], None]] = []
_set_aside: dict[str, str] = {}
"""By path, the hidden name of the file that lay there until it was opened for writing."""


def guard(user: object, status: os.stat_result) -> None:
    """Protect the file that has this `status`, for as long as `user` lives."""
    with _lock:
        _watch_open()
        if not _undo:
            _undo.append(torch_private.redirect_torch_save(_saving))
            if sys.platform == "win32" and importlib.util.find_spec("safetensors"):
                _undo.append(_redirect_safetensors())
        _in_use[user] = status
        weakref.finalize(user, _end_if_unused)


def _end_if_unused() -> None:
    with _lock:
        while _undo and not list(_in_use):
            _undo.pop()()


def _users(destination: Any) -> list[object]:
    if not isinstance(destination, _PATH) or not os.access(destination, os.W_OK):
        return []
    status = os.stat(destination)
    with _lock:
        return [user for user, other in list(_in_use.items()) if os.path.samestat(status, other)]


def _saving(destination: Any) -> AbstractContextManager[Any]:
    return (_restoring if isinstance(destination, io.IOBase) else _replacing)(destination)


@contextmanager
def _restoring(file: io.IOBase) -> Iterator[io.IOBase]:
    """If `torch.save` fails on a file that was opened over one in use, the old one gets its name back."""
    name = getattr(file, "name", None)
    target = os.path.realpath(os.fsdecode(name)) if isinstance(name, _PATH) else ""
    try:
        yield file
        if target in _set_aside:
            file.flush()  # A full disk may show only now.
    except BaseException:
        if aside := _set_aside.pop(target, None):
            with suppress(OSError):
                file.close()  # What else was written to it would be lost unnoticed.
            os.replace(aside, target)
        raise
    _give_up(target)


def _give_up(target: str, aside: str | None = None) -> None:
    """Remove the file that was set aside from `target`, or put it back. With `aside`, only if it is that one."""
    with _lock:
        if target in _set_aside and aside in (None, _set_aside[target]):
            aside = _set_aside.pop(target)
            if _was_never_opened(target):
                os.replace(aside, target)
            else:
                _remove(aside)


def _was_never_opened(target: str) -> bool:
    """The open may have failed, or have been of another file: its audit event leaves out `dir_fd`."""
    with suppress(OSError):
        return (status := os.stat(target)).st_size == 0 and status.st_mtime == _NEVER_OPENED
    return False


def _remove(path: str) -> None:
    with suppress(OSError):  # Its folder may be gone.
        users = _users(path)
        if (fd := disk.remove_open_file(path)) is not None:
            for user in users:
                weakref.finalize(user, os.close, os.dup(fd))
            os.close(fd)


@contextmanager
def _replacing(destination: Any) -> Iterator[Any]:
    """Where a writer is to write. A file in use is replaced only once the new one is complete."""
    if not _users(destination):
        yield destination
        return
    name = os.fsdecode(destination)
    target = os.path.realpath(name)
    with disk.temporary_folder(os.path.dirname(target)) as folder:
        yield (draft := os.path.join(folder, os.path.basename(name)))
        shutil.copymode(target, draft)
        if sys.platform == "win32":  # It renames no file over one that is open.
            with disk.moving_aside(target) as aside:
                os.rename(draft, target)
            _remove(aside)
        else:
            os.replace(draft, target)


def _redirect_safetensors() -> Callable[[], None]:
    """safetensors renames its new file over the old one, which Windows refuses. Returns the undoing."""
    module: Any = importlib.import_module("safetensors.torch")
    serialize_file = module.serialize_file

    def serialize_beside(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        # It replaces a link itself, and so spares a file that the hub's cache shares between revisions.
        with (nullcontext if os.path.islink(filename) else _replacing)(filename) as destination:
            return serialize_file(tensors, destination, *args, **kwargs)

    module.serialize_file = serialize_beside
    return partial(setattr, module, "serialize_file", serialize_file)


@cache
def _watch_open() -> None:
    """Every way in which Python opens a file raises this audit event first, so nothing needs to be patched."""

    @torch_private.never_compiled
    def before_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and isinstance(arguments[0], _PATH):
            _before_writing(os.fsdecode(arguments[0]), empties=bool(arguments[2] & os.O_TRUNC))

    sys.addaudithook(before_open)


def _before_writing(name: str, empties: bool) -> None:
    if _set_aside:  # An earlier writer's file must not come back in the place of a later one's.
        _give_up(os.path.realpath(name))
    if empties and (users := _users(name)):
        target = os.path.realpath(name)
        with disk.moving_aside(target) as aside:
            os.close(os.open(target, os.O_WRONLY | os.O_CREAT, 0o600))
            shutil.copymode(aside, target)
            os.utime(target, (_NEVER_OPENED, _NEVER_OPENED))
        _set_aside[target] = aside
        weakref.finalize(users[0], _give_up, target, aside)
