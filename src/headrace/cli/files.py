"""The files that `headrace run` reads, checked before any model is downloaded."""

import io
import json
import math
import os
import re
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from headrace.cli import terminal
from headrace.errors import OptionError


class Lora(NamedTuple):
    source: str
    scale: float = 1.0
    component: str | None = None


def parse_lora(text: str) -> Lora:
    """`[COMPONENT=]FILE[:SCALE]`. A file that exists may have either sign in its name."""
    component, source, scale = None, os.path.expanduser(text), 1.0
    named = re.fullmatch(r"(\w+)=(.+)", text)
    if named and not os.path.exists(source) and not os.path.exists(source.rpartition(":")[0]):
        component, source = named[1], os.path.expanduser(named[2])
    if ":" in source and not os.path.exists(source):
        source, _, number = source.rpartition(":")
        try:
            scale = float(number)
        except ValueError:
            scale = math.nan
        if not math.isfinite(scale):
            raise OptionError(f"--lora {text}: no such file, and {number!r} is not a scale such as 0.8.")
    cannot_be_on_the_hub = source.startswith(("/", ".")) or source.endswith(".safetensors") or not source
    if cannot_be_on_the_hub and not os.path.exists(source):
        raise OptionError(f"--lora {text}: no such file or folder.")
    return Lora(source, scale, component)


def _decode(data: bytes, what: str, first_line: int = 1) -> str:
    """Text as editors save it, in UTF-8 or UTF-16 and with any line ends."""
    try:
        text = io.StringIO(data.decode(json.detect_encoding(data)), newline=None).read()
    except UnicodeDecodeError as error:
        line = first_line + data.count(b"\n", 0, error.start)
        raise OptionError(f"{what}: line {line} is not Unicode text. Save the file as UTF-8.") from error
    return text.replace("\ufeff", "")  # Files that were joined have a byte order mark in the middle.


def _read_text(name: str, what: str) -> str:
    try:
        return _decode(sys.stdin.buffer.read() if name == "-" else Path(os.path.expanduser(name)).read_bytes(), what)
    except OSError as error:
        raise OptionError(f"{what} cannot be read ({error.strerror}).") from error


def read_stdin() -> str:
    """Without the blank lines before it and the space after it. The first line keeps its indent."""
    return re.sub(r"\A\s*\n", "", _read_text("-", "Standard input").rstrip())


def piped_lines() -> Iterator[str]:
    """Each as soon as it has come, since the program that writes may wait for the answer."""
    for number, data in enumerate(sys.stdin.buffer, 1):
        if not json.detect_encoding(data).startswith("utf-8"):  # In UTF-16, that byte need not end a line.
            data += sys.stdin.buffer.read()
        yield from _decode(data, "Standard input", number).split("\n")


def read_piped() -> str:
    """The text that is piped or redirected to the command, if any."""
    with suppress(io.UnsupportedOperation):
        # A terminal, or the /dev/null that nohup leaves, which cannot be read.
        if sys.stdin is None or stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):
            return ""
    # A script may pass on a pipe that it never closes.
    words = f"Waiting for standard input to end. If there is none, add <{os.devnull}."
    hint = threading.Timer(3, terminal.note, [words])
    hint.start()
    try:
        return read_stdin()
    finally:
        hint.cancel()


def read_prompts(name: str) -> dict[int, str]:
    """The lines that are not blank, by number. "-" is standard input."""
    lines = (line.strip() for line in _read_text(name, f"--prompts {name}").split("\n"))
    if prompts := {number: line for number, line in enumerate(lines, 1) if line}:
        return prompts
    raise OptionError(f"--prompts {name} has no prompts. Write one on each line.")
