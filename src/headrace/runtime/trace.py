"""What happened while a trace was open."""

import os
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from headrace.errors import OptionError
from headrace.planning.plan import Plan, Tier
from headrace.runtime.stats import Record
from headrace.transfer.journal import Span

MOST_SPANS = 500_000

WRITERS: dict[str, Callable[["Trace"], str]] = {}
"""By suffix. They belong to a higher layer, which puts them here."""


class Level(NamedTuple):
    at: float
    held: dict[Tier, int]
    budgets: dict[Tier, int]


class Trace:
    """Times are seconds on `time.perf_counter`. Of a very long run, only the end is kept."""

    def __init__(self, record: Record, title: str) -> None:
        self._record, self.title = record, title
        self.plan: Plan = record.plan
        self.spans: deque[Span] = deque(maxlen=MOST_SPANS)
        self.levels: deque[Level] = deque(maxlen=MOST_SPANS // 10)
        self.start = self.end = time.perf_counter()
        self._held = -1, -1, -1
        self.look()

    def add(self, span: Span) -> None:
        if len(self.spans) == MOST_SPANS:
            self.start = max(self.start, self.spans[0].end)
        self.spans.append(span)
        self.look()

    def look(self) -> None:
        """Note the time, and the memory if that has changed."""
        ledger, plan, self.end = self._record.ledger, self._record.plan, time.perf_counter()
        if (held := (ledger.vram.held, ledger.vram2.held, ledger.ram.held)) != self._held or plan is not self.plan:
            self._held, self.plan = held, plan
            self.levels.append(Level(self.end, dict(zip(Tier, held, strict=False)), dict(plan.budgets)))

    def snapshot(self) -> list[Span]:
        """The spans so far, in the order in which they began. One that was under way at the start is cut there."""
        spans = (span._replace(start=max(span.start, self.start)) for span in self.spans.copy())
        return sorted((span for span in spans if span.end >= span.start), key=lambda span: span.start)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page (.html), or a trace for ui.perfetto.dev (.json)."""
        path = Path(path).expanduser()
        if (writer := WRITERS.get(path.suffix.lower())) is None:
            raise OptionError(f"{path}: the name of a trace must end in {' or '.join(WRITERS)}.")
        path.write_text(writer(self), encoding="utf-8", errors="backslashreplace")
