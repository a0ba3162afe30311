"""A trace as one HTML page, with no script and nothing to fetch."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.insight.formatting import format_time
from headrace.insight.timeline import COLUMNS, Timeline, verdict
from headrace.planning.plan import Plan, Tier
from headrace.planning.sizes import format_size
from headrace.runtime.stats import tables_of
from headrace.runtime.trace import MOST_SPANS, Trace
from headrace.transfer.journal import Span

PASSES_IN_DETAIL = 2
SLOWEST = 10


def render(trace: Trace) -> str:
    import jinja2

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("headrace.insight"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update(size=format_size, time=format_time, percent=lambda share: f"{share * 100:.3f}%")
    spans, plan, tables = trace.snapshot(), trace.plan, tables_of(trace.plan)
    lanes = ["disk", *["bus"] * any(span.lane == "bus" for span in spans), "wait", "compute"]
    passes = [span for span in spans if span.lane == "pass"]
    detail = None
    if len(passes) > PASSES_IN_DETAIL:
        first = min(len(passes) // 2, len(passes) - PASSES_IN_DETAIL)
        detail = Timeline.of(spans, lanes, passes[first].start, passes[first + PASSES_IN_DETAIL - 1].end, tables)
    return pages.get_template("page.html").render(
        title=trace.title,
        plan=plan,
        seconds=trace.end - trace.start,
        passes=len(passes),
        is_cut=len(trace.spans) == MOST_SPANS,
        verdict=verdict(spans),
        whole=Timeline.of(spans, lanes, trace.start, trace.end, tables),
        detail=detail,
        memory={tier: _memory(trace, tier) for tier in plan.budgets},
        placement=_placement(plan, tables),
        totals=plan.bytes_by_tier(),
        lanes=lanes,
        slowest=_slowest(spans, tables),
    )


def _memory(trace: Trace, tier: Tier) -> dict[str, Any]:
    """Steps of what was held and of the budget, as the points of lines that are `COLUMNS` wide and 1 high."""
    levels, length = trace.levels.copy(), max(trace.end - trace.start, 1e-9)
    columns: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    for level in levels:
        column = max(int((level.at - trace.start) / length * COLUMNS), 0)
        columns[column].append((level.held[tier], level.budgets.get(tier, 0)))
    top = 1.08 * max(1, *(size for pairs in columns.values() for pair in pairs for size in pair))

    def line(which: int) -> str:
        points = []
        for (left, column), right in zip(columns.items(), [*list(columns)[1:], COLUMNS], strict=True):
            most, last = (1 - size / top for size in (max(pair[which] for pair in column), column[-1][which]))
            points.append(f"{left},{most:.3f} {left},{last:.3f} {right},{last:.3f}")
        return " ".join(points)

    peak = max(levels, key=lambda level: level.held[tier])
    sizes = {"peak": peak.held[tier], "budget_at_peak": peak.budgets.get(tier, 0)}
    return {"held": line(0), "budget": line(1), "width": COLUMNS, **sizes}


def _placement(plan: Plan, tables: Mapping[str, str]) -> dict[str, dict[str, Counter[Tier]]]:
    """By component and block, the bytes in each tier."""
    placement: dict[str, dict[str, Counter[Tier]]] = defaultdict(lambda: defaultdict(Counter))
    for block in plan.blocks:
        for weight in block.weights:
            placement[block.component][tables.get(block.name, block.name)][plan.tiers[weight.name]] += weight.nbytes
    return placement


def _slowest(spans: Sequence[Span], tables: Mapping[str, str]) -> list[tuple[str, dict[str, float]]]:
    """The reads of a table of experts go in the row of its module, which is what waits for them."""
    modules = {row: table.rpartition(".")[0] for row, table in tables.items()}
    seconds: defaultdict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for span in spans:
        if span.lane != "pass":
            seconds[modules.get(span.name, span.name)][span.lane] += span.end - span.start
    return sorted(seconds.items(), key=lambda item: -item[1]["wait"] - item[1]["compute"])[:SLOWEST]
