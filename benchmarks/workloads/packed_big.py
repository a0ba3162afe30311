"""A random Qwen3-32B in Q4_K_M on the CPU: with 8 GB free beside llama.cpp, and in its smallest budget."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import llamacpp, machine, steps, targets
from benchmarks.contenders import HEADRACE
from benchmarks.random_gguf import QWEN3_32B, random_gguf
from benchmarks.results import Outcome
from benchmarks.spec import GB, Case, Target, Workload


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    model = random_gguf(directory, QWEN3_32B.small() if small else QWEN3_32B)
    # Reading the context is a pass through all the weights, which is warm-up enough.
    token = Case("A decoded token", partial(steps.decode, context=1), 5, [targets.faster_than_peers(2.5)], long=True)
    yield Workload(
        "A random Qwen3-32B as Q4_K_M",
        model,
        [token],
        [llamacpp.beyond_ram(model), HEADRACE],
        free=machine.nearly_all_free_ram() if small else 8 * GB,
        rounds=1,
        in_turn=True,
        reference=llamacpp.NAME,
        exact=False,
    )
    yield Workload(
        "A random Qwen3-32B as Q4_K_M, in its smallest budget",
        model,
        [replace(token, passes=1, targets=[Target("a budget of at most 1 GB", _smallest_budget)])],
        [replace(HEADRACE, load=partial(HEADRACE.load, ram="min"))],
        rounds=1,
        reference="headrace",
        exact=False,
    )


def _smallest_budget(outcome: Outcome) -> tuple[str, bool]:
    import headrace

    budget = headrace.plan(outcome.run.workload.model.source, device="cpu", ram="min").budgets["ram"]
    return f"{budget / GB:.2f} GB", budget <= 1 * GB
