"""Keeps `torch.save` from destroying a checkpoint that is in use.

It empties its destination before it asks for the first weight. So for as long as a file in its format is open, a
destination that is that very file is unlinked first: the old bytes stay readable, and the new ones go to a new file.
"""

import os
import threading
import weakref
from collections.abc import Callable

from headrace import torch_private
from headrace.tensors.file import File

_lock = threading.RLock()
_files: weakref.WeakSet[File] = weakref.WeakSet()
_undo: list[Callable[[], None]] = []


def guard(file: File) -> None:
    with _lock:
        if not _undo:
            _undo.append(torch_private.before_torch_save(_step_aside))
        _files.add(file)
        weakref.finalize(file, _end_if_unused)


def _end_if_unused() -> None:
    with _lock:
        if _undo and not list(_files):
            _undo.pop()()


def _step_aside(destination: object) -> None:
    if isinstance(destination, str | os.PathLike) and os.access(destination, os.W_OK):
        status = os.stat(destination)
        if any(os.path.samestat(status, os.fstat(file.fd)) for file in list(_files)):
            os.unlink(os.path.realpath(destination))
