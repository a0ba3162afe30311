"""A run as Markdown."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import psutil
import torch

from benchmarks import gpu
from benchmarks.results import Outcome, Run
from benchmarks.spec import GB, Contender, Target, Workload


def render(run: Run) -> str:
    workload = run.workload
    card = "" if workload.device == "cpu" else f"{gpu.api().get_device_name()}, "
    parts = [
        f"## {title(run.workload)}",
        f"{card}{torch.get_num_threads()} threads, {_gb(psutil.virtual_memory().total)} of RAM, "
        f"torch {torch.__version__}. Rounds: {workload.rounds}.",
    ]
    for case in workload.cases:
        outcome = Outcome(run, case)
        if rows := [_row(outcome, each) for each in workload.contenders if each.name in outcome.samples]:
            parts += [f"### {case.name}", table(rows), *_limit(outcome), *_cache_warnings(outcome)]
            if case.targets:
                parts.append(table([_verdict(outcome, target) for target in case.targets]))
    notes = [f"{each.name}: {each.note}" for each in workload.contenders if each.note and not each.missing()]
    parts.append("\n".join(f"- {note}" for note in notes + run.notes))
    return "\n\n".join(parts) + "\n"


def figures(run: Run) -> Iterator[dict[str, object]]:
    """For each case, the median seconds of each contender and the limit."""
    for case in run.workload.cases:
        outcome, limit = Outcome(run, case), None
        with suppress(KeyError):
            limit = outcome.limit
        if seconds := {name: sample.time for name, sample in outcome.samples.items()}:
            yield {"workload": title(run.workload), "case": case.name, "seconds": seconds, "limit": limit}


def title(workload: Workload) -> str:
    budgets = {"VRAM": workload.vram, "RAM": workload.ram}
    budget = " and ".join(f"{_gb(nbytes)} of {tier}" for tier, nbytes in budgets.items() if nbytes is not None)
    memory = f" with {_gb(workload.free)} free" if workload.free else budget and f" in {budget}"
    return f"{workload.title}: {_gb(workload.model.nbytes)}{memory}"


def _row(outcome: Outcome, contender: Contender) -> dict[str, str]:
    name = contender.name
    sample = outcome.samples[name]
    row = {
        "Contender": name,
        "Median": _ms(sample.time),
        "Range": f"{min(sample.seconds) * 1000:,.0f}–{_ms(max(sample.seconds))}",
        "Time ÷ headrace's": _or_dash(lambda: f"{sample.time / outcome.samples['headrace'].time:.2f}×"),
        "Share of the limit": "–" if name == "plain" else _or_dash(lambda: f"{outcome.share_of_limit(name):.0%}"),
        "Read per pass": _gb(sample.read_per_pass),
        "Peak RAM": _gb(sample.peak_ram),
    }
    if outcome.run.workload.device != "cpu":
        row["Peak VRAM"] = _gb(sample.peak_vram)
    if "plain" not in outcome.samples:
        del row["Share of the limit"]
    if not outcome.run.workload.exact:
        row[f"Output's distance from {outcome.run.workload.reference}"] = _or_dash(
            lambda: f"{outcome.distance(name):.1%}"
        )
    elif contender.same_output:
        row["Identical"] = _or_dash(lambda: "yes" if outcome.identical(name) else "NO")
    else:
        row["Identical"] = "–"
    return row


def _limit(outcome: Outcome) -> list[str]:
    terms = []
    for link, seconds in outcome.transfer_seconds.items():
        rate, setting = outcome.run.bandwidth(link)
        least = f"needs {_ms(seconds)} for {_gb(seconds * rate)}" if seconds else "runs"
        terms.append(f"{link} {least} at {_gb(rate)}/s ({setting})")
    if "plain" not in outcome.samples:
        return [f"The {term}." for term in terms]
    terms.insert(0, f"compute takes {_ms(outcome.samples['plain'].time)}")
    return [f"The limit is {_ms(outcome.limit)}: {', and the '.join(terms)}."]


def _cache_warnings(outcome: Outcome) -> list[str]:
    """Names who read clearly less than the budget forces it to. The margin allows for unused embedding rows."""
    least = outcome.case.sweeps * outcome.run.workload.least_bytes.get("disk", 0)
    return [
        f"**{name} read less than the budget implies: it had more memory, or a warm cache.**"
        for name, sample in outcome.samples.items()
        if name != "plain" and sample.read_per_pass < 0.9 * least
    ]


def _verdict(outcome: Outcome, target: Target) -> dict[str, str]:
    try:
        measured, met = target.judge(outcome)
    except KeyError:
        return {"Target": target.text, "Measured": "not measured", "Met": "–"}
    return {"Target": target.text, "Measured": measured, "Met": "yes" if met else "NO"}


def _or_dash(cell: Callable[[], str]) -> str:
    try:
        return cell()
    except KeyError:
        return "–"


def table(rows: Sequence[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"


def _gb(nbytes: float) -> str:
    return f"{nbytes / GB:.2f} GB"
