"""`headrace exec`: a script that was written for CUDA, run as `python` would run it."""

import atexit
import builtins
import contextlib
import os
import sys
import types
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import headrace
from headrace.cli.terminal import plain_errors, starting

SETTINGS = {"allow_interspersed_args": False}
"""Whatever follows the script's name is the script's."""

_until_exit = contextlib.ExitStack()


class Handover(BaseException):
    """Takes the script out of typer, which would treat its EOFError, interrupt or broken pipe as its own."""

    def __init__(self, script: Path) -> None:
        self.script = script


def run_as_main(script: Path) -> None:
    """Unlike with `runpy`, the module stays `__main__` for the script's threads and exit handlers."""
    path = str(script.absolute())
    module, loader = types.ModuleType("__main__"), SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"] = module
    sys.path.insert(0, str(script.resolve().parent))
    exec(loader.source_to_code(script.read_bytes(), path), vars(module))


def execute(
    script: Annotated[Path, Argument(metavar="SCRIPT", exists=True, dir_okay=False, help="A Python file.")],
    args: Annotated[list[str] | None, Argument(metavar="[ARGS]...", help="Passed to the script.")] = None,
    to: Annotated[str, Option(metavar="DEVICE", help="mps or cpu. auto leaves real CUDA alone.")] = "auto",
) -> None:
    """Run a script that was written for CUDA on MPS or on the CPU."""
    # torch reads this when it is imported. Unlike the redirect's own fallback, it also covers backward passes.
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    sys.argv = [str(script), *(args or ())]
    starting(f"Starting {script}")
    with plain_errors():  # The script's own errors keep their tracebacks.
        _until_exit.enter_context(headrace.redirect_cuda(to))
    atexit.register(_until_exit.close)  # Not sooner: the script's threads and exit handlers may still be at work.
    raise Handover(script)
