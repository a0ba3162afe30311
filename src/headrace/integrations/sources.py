"""What the name of a model can stand for. Without torch, so that the command can refuse a mistyped path at once."""

import os
import re
from pathlib import Path

from headrace.errors import CheckpointError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_TAGGED = re.compile(r"(..+?)\s*:\s*([\w./-]+)")


def split_tag(source: str | os.PathLike[str]) -> tuple[str | Path, str] | None:
    """The two parts of a name like "owner/model:Q4_K_M". A file or folder that exists may have a colon in its name."""
    tagged = _TAGGED.fullmatch(os.fspath(source).strip())
    if not tagged or _is_here(source) or os.path.isfile(os.path.expanduser(tagged[1])):
        return None
    return tagged[1] if isinstance(source, str) else Path(tagged[1]), tagged[2]


def refuse_absent(source: str | os.PathLike[str]) -> None:
    """Refuses what is neither on this machine nor a name that the hub could have."""
    if tagged := split_tag(source):
        return refuse_absent(tagged[0])
    fits_the_hub = isinstance(source, str) and _HUB_NAME.fullmatch(source)
    if not _is_here(source) and (not fits_the_hub or os.fspath(source).endswith((".safetensors", ".gguf"))):
        raise CheckpointError(f"{os.fspath(source)!r}: there is no such file or folder.")


def _is_here(source: str | os.PathLike[str]) -> bool:
    path = os.path.expanduser(source)
    return os.path.isdir(path) or os.path.isfile(path)
