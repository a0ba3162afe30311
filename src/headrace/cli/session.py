"""One use of `headrace run`: what was asked, and the measuring of the work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import headrace
from headrace.cli import outputs, terminal
from headrace.cli.meter import Meter
from headrace.cli.ranks import Alone


@dataclass
class Session:
    """The arguments that mean something to every kind of model, already checked."""

    prompt: str | None
    prompts: dict[int, str] | None
    """The lines of --prompts, by number."""
    batch_size: int | None
    images: list[Path]
    settings: dict[str, Any]
    """From --set."""
    seed: int | None
    output: Path | None
    report: Path | None
    inputs: outputs.Inputs
    team: Alone

    @contextmanager
    def measured(self, model: Any, unit: str) -> Iterator[Meter]:
        """Closes the work with its report and its summary."""
        handle: Any = headrace.handle(model)
        meter = Meter(handle)
        if self.report:
            with handle.trace() as trace:
                yield meter
            with outputs.replacing(self.report) as partial:
                trace.save(partial)
        else:
            yield meter
        terminal.note(meter.summary(unit))
