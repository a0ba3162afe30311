"""A random Wan 14B with a quarter of its blocks, and half of those in VRAM."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import models, on_gpu, steps
from benchmarks.spec import Case, Workload


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    on_gpu.require(small, "diffusers")
    model = models.random_wan(directory, layers=10, **({"heads": 2, "ffn": 1024} if small else {}))
    step = partial(steps.wan, **({"height": 32, "width": 32} if small else {}))
    cases = [
        Case("A step on 1 frame of 832×480", partial(step, frames=1), 3, on_gpu.DIFFUSION_GOALS),
        Case("A step on 33 frames of 832×480", partial(step, frames=33), 2, on_gpu.DIFFUSION_GOALS),
    ]
    yield on_gpu.half_in_vram("A random Wan with 10 blocks", model, cases)
