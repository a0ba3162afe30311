"""What the benchmarks that run as `python -m benchmarks.NAME` share: arguments, clocks, and the table of verdicts."""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TypeVar

from benchmarks import machine, report
from benchmarks.__main__ import DEFAULT_DIRECTORY

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    dir: Path
    small: bool
    only: Sequence[str]
    rounds: int
    gpu: bool = False

    def wants(self, name: str) -> bool:
        return not self.only or any(part.lower() in name.lower() for part in self.only)


@dataclass(frozen=True)
class Check:
    """A row of the table."""

    case: str
    measured: str
    target: str
    met: bool
    identical: bool


def main(name: str, checks: Callable[[Settings], Iterable[Check]], rounds: int = 1, verdict: str = "Identical") -> None:
    """Prints the table. The exit status is non-zero when an output is wrong, but not for a missed target."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=sys.modules["__main__"].__doc__)
    parser.add_argument("--dir", type=Path, default=DEFAULT_DIRECTORY, help="where random models and scratch files go")
    parser.add_argument("--small", action="store_true", help="less work, to check that the benchmark runs")
    parser.add_argument("--only", type=lambda text: text.split(","), default=(), metavar="PART_OF_A_NAME,...")
    parser.add_argument("--rounds", type=int, default=rounds, help="more for steadier figures (default: %(default)s)")
    parser.add_argument("--gpu", action="store_true", help="with --small, simulate a GPU where there is none")
    settings = Settings(**vars(parser.parse_args()))
    settings.dir.mkdir(parents=True, exist_ok=True)
    quieten()
    done = []
    for check in checks(settings):
        print(f"{check.case}: {check.measured}", file=sys.stderr, flush=True)
        done.append(check)
    if not done:
        sys.exit("--only matches nothing.")
    print(f"## {name}\n\n{report.table([_cells(check, verdict) for check in done])}\n")
    sys.exit(not all(check.identical for check in done))


def _cells(check: Check, verdict: str) -> dict[str, str]:
    met, identical = ("yes" if each else "NO" for each in (check.met, check.identical))
    return {"Case": check.case, "Measured": check.measured, "Target": check.target, "Met": met, verdict: identical}


def quieten() -> None:
    from huggingface_hub.utils import disable_progress_bars
    from transformers.utils import logging

    disable_progress_bars()
    logging.disable_progress_bar()


def timed(work: Callable[[], T], device: str = "cpu") -> tuple[float, T]:
    began = machine.clock(device)
    result = work()
    return machine.clock(device) - began, result


def steady(step: Callable[[], T], passes: int, device: str = "cpu") -> tuple[float, list[T]]:
    """The median seconds of passes without a pause, and their outputs. An untimed one uses up any head start."""
    step()
    seconds, outputs = zip(*(timed(step, device) for _ in range(passes)), strict=True)
    return median(seconds), list(outputs)


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{int(seconds < 0.1)}f} ms"
