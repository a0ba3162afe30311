"""Printing. Whatever a model, a file or a user wrote reaches the terminal as text and nothing else."""

import errno
import io
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

import typer

from headrace.errors import HeadraceError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tab and newline.
_EXTRAS = {
    "transformers": "transformers",
    "huggingface_hub": "transformers",
    "safetensors": "transformers",
    "tqdm": "transformers",
    "diffusers": "diffusers",
    "PIL": "diffusers",
    "imageio_ffmpeg": "diffusers",
    "fastapi": "serve",
    "pydantic": "serve",
    "starlette": "serve",
    "uvicorn": "serve",
    "peft": "all",
}


def _write(stream: TextIO, text: str) -> None:
    text = _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r", ""))
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def out(text: str) -> None:
    """A piece of the result, shown at once."""
    if sys.platform == "win32":
        _out_on_windows(text)
    else:
        _write(sys.stdout, text)


def _out_on_windows(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and not os.environ.get("PYTHONIOENCODING"):
        sys.stdout.reconfigure(encoding="utf-8")  # A file or a pipe has a code page, which lacks most characters.
    try:
        _write(sys.stdout, text)
    except OSError as error:
        if error.errno != errno.EINVAL:  # This is how Windows reports that the pipe's reader has gone.
            raise
        with open(os.devnull, "wb") as nowhere:  # Or the flush at exit would fail in the same way.
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from error


def note(line: str) -> None:
    _write(sys.stderr, line + "\n")


def starting(work: str) -> None:
    """A sign of life before torch is imported, which takes seconds. Only for a person: a log or a pipe gets none."""
    if sys.stderr and sys.stderr.isatty():
        note(f"{work} ...")


def aside(text: str) -> None:
    """Shown at once, but no part of the result."""
    _write(sys.stderr, text)


@contextmanager
def progress() -> Iterator[Callable[[str, float], None]]:
    """Gives a function of a label and the share that is done. A terminal has one line rewritten, and a log gets few."""
    in_place, line, quarter = sys.stderr.isatty(), "", -1

    def show(label: str, share: float) -> None:
        nonlocal line, quarter
        if in_place:
            line = f"{label}: {share:.0%}"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        elif quarter < (quarter := int(4 * share)):
            note(f"{label}: {share:.0%}")

    try:
        yield show
    finally:
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)


@contextmanager
def on_signal(number: int, handler: Callable[[], None]) -> Iterator[None]:
    previous = signal.signal(number, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextmanager
def plain_errors() -> Iterator[None]:
    """What the user can mend ends the command with one message. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except BrokenPipeError:
        raise  # typer exits quietly on this, as on Ctrl-C.
    except Exception as error:
        if _is_from_ctrl_c(error):
            raise KeyboardInterrupt from None
        if (message := _explain(error)) is None:
            raise
        note(f"headrace: {message}")
        raise typer.Exit(1) from error


def _is_from_ctrl_c(error: BaseException | None) -> bool:
    """An interrupt while a class is being defined comes out as a RuntimeError, and then as a failed import."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _is_from_ctrl_c(error.__cause__))


def _explain(error: Exception) -> str | None:
    if isinstance(error, ModuleNotFoundError) and error.name in _EXTRAS:
        return f"this needs {error.name}. Install it with: pip install 'headrace[{_EXTRAS[error.name]}]'"
    if isinstance(error, HeadraceError | OSError | ImportError):
        return str(error).strip()
    if isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())) or type(error) is MemoryError:
        sentences = " ".join(str(error).split()).split(". ")[:2]  # The rest is allocator detail.
        cause = ". ".join(sentences).rstrip(".") or "Out of memory"
        return f"{cause}. Leave more room with a lower --vram or --ram, or ask for a smaller batch, prompt or picture."
    return None
