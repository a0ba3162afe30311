"""A quarter of Wan 14B in a quarter of a gaming machine: 2 GB of VRAM and 4 GB of RAM, with the rest on disk."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.contenders import GROUP_OFFLOAD, HEADRACE, PLAIN
from benchmarks.spec import Workload
from benchmarks.workloads import gpu_wan


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    for workload in gpu_wan.workloads(directory, small):
        share = workload.model.nbytes / 28.6  # Of the whole model's gigabytes.
        budgets = {"vram": int(8 * share), "ram": int(16 * share)}
        yield replace(workload, cases=workload.cases[:1], contenders=[PLAIN, GROUP_OFFLOAD, HEADRACE], **budgets)
