"""Keeps this process from destroying a checkpoint that is in use by saving over it.

A writer empties its destination before it asks for the first weight. So the new bytes go to a new file under the same
name, and the old ones stay readable through the descriptor that the model has.
"""

import os
import shutil
import stat
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from headrace import torch_private

_lock = threading.RLock()
_in_use: weakref.WeakKeyDictionary[object, os.stat_result] = weakref.WeakKeyDictionary()
_undo: list[Callable[[], None]] = []


def guard(user: object, status: os.stat_result) -> None:
    """Protect the file that has this `status`, for as long as `user` lives."""
    with _lock:
        _watch_open()
        if not _undo:
            _undo.append(torch_private.redirect_torch_save(_replacing))
        _in_use[user] = status
        weakref.finalize(user, _end_if_unused)


def _end_if_unused() -> None:
    with _lock:
        if _undo and not list(_in_use):
            _undo.pop()()


def _is_in_use(destination: Any) -> bool:
    if not isinstance(destination, str | bytes | os.PathLike) or not os.access(destination, os.W_OK):
        return False
    status = os.stat(destination)
    with _lock:
        return any(os.path.samestat(status, other) for other in list(_in_use.values()))


@contextmanager
def _replacing(destination: Any) -> Iterator[Any]:
    """Where `torch.save` is to write. A file in use is replaced only once the new one is complete."""
    if not _is_in_use(destination):
        yield destination
        return
    target = os.path.realpath(destination)
    with tempfile.TemporaryDirectory(prefix=".headrace-", dir=os.path.dirname(target)) as folder:
        yield (draft := os.path.join(folder, os.path.basename(destination)))
        shutil.copymode(target, draft)
        os.replace(draft, target)


@cache
def _watch_open() -> None:
    """Every way in which Python opens a file raises this audit event first, so nothing needs to be patched."""

    @torch_private.never_compiled
    def before_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_TRUNC and _is_in_use(arguments[0]):
            target = os.path.realpath(arguments[0])
            mode = stat.S_IMODE(os.stat(target).st_mode)
            os.unlink(target)
            os.close(os.open(target, os.O_WRONLY | os.O_CREAT, mode))

    sys.addaudithook(before_open)
