"""From a trace's spans to what a page draws: lanes of bars, and one sentence on what limits the run."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from headrace.insight.formatting import format_speed, format_time
from headrace.planning.sizes import format_size
from headrace.transfer.journal import Span

COLUMNS = 400
MOST_BARS = 1500
MOSTLY_COMPUTING = 0.1
"""Waits below this share of the time are not what limits a run."""


class Bar(NamedTuple):
    """`left` and `width` are shares of the timeline, and `height` of the lane."""

    left: float
    width: float
    height: float
    label: str


@dataclass
class Timeline:
    lanes: dict[str, list[Bar]]
    busy: dict[str, float]
    passes: list[float]
    """Where each begins, unless they are too many to draw."""
    ticks: list[str]

    @classmethod
    def of(
        cls, spans: Sequence[Span], lanes: Iterable[str], start: float, end: float, tables: Mapping[str, str]
    ) -> "Timeline":
        length = max(end - start, 1e-9)
        bars: dict[str, list[tuple[float, float, Span]]] = {lane: [] for lane in (*lanes, "pass")}
        for span in spans:
            if span.end > start and span.start < end and span.lane in bars:
                bars[span.lane].append((max(span.start - start, 0) / length, min((span.end - start) / length, 1), span))
        passes = [left for left, _, _ in bars.pop("pass")]
        return cls(
            {lane: _bars(lane_bars, tables) for lane, lane_bars in bars.items()},
            {lane: min(sum(right - left for left, right, _ in lane_bars), 1) for lane, lane_bars in bars.items()},
            passes if len(passes) <= COLUMNS // 4 else [],
            [format_time(length * quarter / 4) for quarter in range(5)],
        )


def _bars(spans: Sequence[tuple[float, float, Span]], tables: Mapping[str, str]) -> list[Bar]:
    """One for each span, or if those are many, one for each column, as high as the lane was busy in it."""
    if len(spans) <= MOST_BARS:
        return [Bar(left, right - left, 1, _label(span, tables)) for left, right, span in spans]
    busy = [0.0] * COLUMNS
    for left, right, _ in spans:
        for column in range(int(left * COLUMNS), min(int(right * COLUMNS) + 1, COLUMNS)):
            busy[column] += min(right * COLUMNS, column + 1) - max(left * COLUMNS, column)
    return [
        Bar(at / COLUMNS, 1 / COLUMNS, min(share, 1), f"{share:.0%} busy") for at, share in enumerate(busy) if share
    ]


def _label(span: Span, tables: Mapping[str, str]) -> str:
    size = f", {format_size(span.nbytes)}" if span.nbytes else ""
    return f"{tables.get(span.name, span.name) or 'model'}: {format_time(span.end - span.start)}{size}"


def verdict(spans: Sequence[Span]) -> str:
    seconds, nbytes = dict.fromkeys(("pass", "disk", "bus", "wait", "compute"), 0.0), Counter[str]()
    for span in spans:
        seconds[span.lane] += span.end - span.start
        nbytes[span.lane] += span.nbytes
    # On a GPU the host's passes end early, and a backward pass is outside them.
    total = max(seconds["pass"], seconds["compute"] + seconds["wait"])
    if not total:
        return "The model was not called while the trace was open."
    waiting, link = seconds["wait"] / total, max(("disk", "bus"), key=seconds.__getitem__)
    if waiting < MOSTLY_COMPUTING or not seconds[link]:
        return f"Computation limits this run: the model waited for weights {waiting:.0%} of the time."
    speed, fix = format_speed(nbytes[link] / seconds[link]), "more RAM" if link == "disk" else "more VRAM"
    if seconds[link] < 0.7 * total:
        return (
            f"The {link} and the computation take turns in this run: the model waited for weights {waiting:.0%} of the "
            f"time, yet the {link} was busy only {seconds[link] / total:.0%} of it, so {fix} would help."
        )
    return (
        f"The {link} limits this run: it moved {format_size(nbytes[link])} at {speed}, and the model waited for it "
        f"{waiting:.0%} of the time, so {fix} or smaller weights would help."
    )
