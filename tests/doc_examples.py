"""Finds the examples in a page of Markdown."""

import re
import shlex
import textwrap
from dataclasses import dataclass

PYTHON, SHELL, DATA = ("python", "py"), ("", "bash", "sh", "shell"), ("json", "text", "toml")
"""The languages of fenced blocks. Output and diagrams are marked `text`, or they are taken for commands."""

_BLOCK_OR_SYNOPSIS = re.compile(
    r"^[ ]*(?P<fence>```+|~~~+)(?P<language>[^\n]*)\n(?P<body>.*?)^[ ]*(?P=fence)|`(?P<synopsis>headrace\s[^`]+)`",
    re.DOTALL | re.MULTILINE,
)
_PLACEHOLDERS = {"COMMAND": "run", "SCRIPT": "train.py", "PATH": ".", "PROMPT": "hello"}


@dataclass
class Example:
    line: int
    text: str
    is_python: bool = False

    @property
    def words(self):
        return [_PLACEHOLDERS.get(word, word) for word in shlex.split(self.text, comments=True)]


def examples_in(page):
    """Python blocks, the lines of shell blocks, and `headrace …` in running text, in their order."""
    for match in _BLOCK_OR_SYNOPSIS.finditer(page):
        line = page.count("\n", 0, match.start()) + 1
        if match["synopsis"]:
            yield Example(line, _command_of(match["synopsis"]))
        elif (language := match["language"].strip()) in PYTHON:
            yield Example(line + 1, textwrap.dedent(match["body"]), is_python=True)
        elif language in SHELL:
            for command in re.finditer(r"^ *([^\s#](?:\\\n|.)*)", match["body"], re.MULTILINE):
                offset = match["body"].count("\n", 0, command.start())
                yield Example(line + 1 + offset, command[1].replace("\\\n", ""))
        elif language not in DATA:
            raise ValueError(f"line {line}: there is no way to run a block of {language!r}")


def _command_of(synopsis):
    """The shortest form of a synopsis. For a bare name, such as `headrace exec`, that is its help."""
    words = re.sub(r"\[.*?\]|…", "", synopsis).split()
    is_name = len(synopsis.split()) == 2 and not words[1].startswith("-")
    return " ".join([*words, "--help"] if is_name else words)
