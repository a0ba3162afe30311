"""An 8 GB random llama in 3 GB of VRAM, with the rest in RAM."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import models, on_gpu, steps, targets
from benchmarks.contenders import ACCELERATE, HEADRACE, PLAIN
from benchmarks.spec import GB, MB, Case, Workload


def workloads(directory: Path, small: bool, from_disk: bool = False) -> Iterator[Workload]:
    on_gpu.require(small)
    vram = 60 * MB if small else 3 * GB
    goals = [targets.faster_than_peers(3), targets.share_of_limit(), targets.identical()]
    yield Workload(
        f"A random llama from {'disk' if from_disk else 'RAM'}",
        models.random_llama(directory, 18, small),
        [Case("A decoded token", steps.decode, 2 if from_disk else 3, goals)],
        [PLAIN, ACCELERATE, HEADRACE],
        ram=vram // 2 if from_disk else None,
        vram=vram,
        rounds=1 if from_disk else 2,
    )
