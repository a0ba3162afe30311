"""The files that `headrace run` writes. None replaces an input, and a write that fails leaves the old file."""

import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from headrace.cli import terminal
from headrace.errors import OptionError

_RESULT = re.compile(r".*\.(jsonl|html|png|jpe?g|webp|bmp|tiff?|gif|mp4|mov|mkv)", re.IGNORECASE)
"""In a model's folder, all but these count as the model's."""
_COMPANION = re.compile(
    r".*\.(safetensors|bin|gguf|ckpt|pth?|py|jinja|model|spm|tiktoken)"
    r"|.*(config|index|token|vocab|merges|template|tekken|normalizer).*\.(json|txt|yaml)",
    re.IGNORECASE,
)
"""Beside a model that is given as one file, only these do: that folder may be the one that the user works in."""


@dataclass
class Inputs:
    """All that a run reads. Files are compared by identity, so links and spellings make no difference."""

    files: Sequence[str | None]
    models: Sequence[str | None]
    """Files, folders or hub names, of adapters too."""

    def writable(self, name: str | Path, flag: str = "-o") -> Path:
        """The path for an output, tried without changing a file that is already there."""
        path = Path(os.path.expanduser(name))
        try:
            if path.is_file() and (victim := self._find(path.stat())):
                raise OptionError(f"{flag} {name} would overwrite {victim}. Choose another name.")
            if path.exists() and not path.is_fifo():  # Closing a named pipe would end its reader.
                open(path, "ab").close()
            if not _is_stream(path):
                _create_beside(Path(os.path.realpath(path)), path.suffix).unlink()
        except OSError as error:
            raise OptionError(f"{path} cannot be written ({error.strerror}). Choose another with {flag}.") from error
        return path

    def _find(self, status: os.stat_result) -> str | None:
        with suppress(OSError, AttributeError):  # Standard input may be closed.
            if os.path.samestat(status, os.fstat(sys.stdin.fileno())):
                return "the file on standard input"
        for path in self._paths():
            with suppress(OSError, ValueError):
                if os.path.samestat(status, path.stat()):
                    return f"{path}, which is an input or part of a model"
        return None

    def _paths(self) -> Iterator[Path]:
        from huggingface_hub.constants import HF_HUB_CACHE

        yield from (Path(os.path.expanduser(name)) for name in self.files if name)
        for name in filter(None, self.models):
            path = Path(os.path.expanduser(name))
            if not os.path.exists(path):  # A folder may have a tag, as in "folder:Q4_K_M".
                path = path.with_name(path.name.partition(":")[0] or path.name)
            if os.path.isfile(path):
                yield path
                yield from (other for other in path.parent.glob("*") if _COMPANION.fullmatch(other.name))
            if os.path.isdir(path) or path.name == "model_index.json":
                yield from _model_files(path if path.is_dir() else path.parent)
        for snapshot in Path(HF_HUB_CACHE).glob("*/snapshots/*"):  # A config or a base model can name any of them.
            yield from _model_files(snapshot)


def _model_files(folder: Path) -> Iterator[Path]:
    for depth in ("*", "*/*", "*/*/*"):  # Unlike "**", these follow links to folders.
        yield from (path for path in folder.glob(depth) if not _RESULT.fullmatch(path.name))


def _is_stream(path: Path) -> bool:
    return (path.exists() and not path.is_file()) or path.parts[:3] in (("/", "dev", "stdout"), ("/", "dev", "fd"))


def _create_beside(target: Path, suffix: str) -> Path:
    partial = target.with_name(f"{target.stem[:48]}.partial-{secrets.token_hex(3)}{suffix}")
    partial.touch(exist_ok=False)
    return partial


@contextmanager
def replacing(path: Path, keep_partial: bool = False) -> Iterator[Path]:
    """A name with the same suffix to write to. That file takes the place of `path` once the block has ended well."""
    if _is_stream(path):
        yield path
        return
    target = Path(os.path.realpath(path))
    partial = _create_beside(target, path.suffix)
    try:
        if target.exists():
            shutil.copymode(target, partial)
        yield partial
        with open(partial, "ab") as file:
            os.fsync(file.fileno())
        os.replace(partial, target)
    except BaseException:
        if keep_partial and partial.stat().st_size:
            terminal.note(f"{path} is as it was. What has been written so far is in {partial}.")
        else:
            partial.unlink(missing_ok=True)
        raise


@contextmanager
def growing(path: Path | None) -> Iterator[TextIO]:
    """A text file whose beginning is worth having, even if its end never comes. None is standard output."""
    if path is None:
        yield sys.stdout
    elif path.exists():
        with replacing(path, keep_partial=True) as partial, open(partial, "w", encoding="utf-8") as file:
            yield file
    else:
        with open(path, "w", encoding="utf-8") as file:
            yield file
