"""The limits on what a header may hold, and the words for what is wrong with a file."""

import reprlib
from collections.abc import Callable, Sequence

from headrace.errors import CheckpointError
from headrace.tensors.file import File

MAX_HEADER_BYTES = 100 * 2**20
MAX_TENSORS = 1_000_000
MOST_LISTED = 6
DAMAGED = "The file is damaged: download or save it again."
UNFINISHED = "The download or copy was probably not finished: fetch the file again."

_short = reprlib.Repr()
_short.maxstring = 160
_short.maxlevel = 2


def quote(value: object) -> str:
    """Something found in a file, made short and safe to show in a terminal."""
    text = _short.repr(value)
    return text if len(text) <= 200 else text[:197] + "..."


def some(items: Sequence[str], show: Callable[[str], str] = quote) -> str:
    rest = f" and {len(items) - MOST_LISTED} more" if items[MOST_LISTED:] else ""
    return ", ".join(map(show, items[:MOST_LISTED])) + rest


def bad_tensor(file: File, name: str, cause: str, fix: str = DAMAGED) -> CheckpointError:
    return CheckpointError(f"{file.name}: tensor {quote(name)} {cause}. {fix}")
