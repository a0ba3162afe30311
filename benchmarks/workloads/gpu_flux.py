"""A random Flux with a third of its blocks, and half of those in VRAM."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import models, on_gpu, steps
from benchmarks.spec import Case, Model, Workload

TITLE = "A random Flux with 18 blocks"


def flux(directory: Path, small: bool) -> Model:
    return models.random_flux(directory, 2, 2, 4) if small else models.random_flux(directory, double=6, single=12)


def step(pixels: int, small: bool) -> partial:
    """For a square picture with this many pixels a side."""
    fewer = 64 if small else 1
    return partial(steps.flux, image_tokens=(pixels // 16) ** 2 // fewer, text_tokens=512 // fewer)


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    on_gpu.require(small, "diffusers")
    cases = [Case(f"A step at {side}×{side}", step(side, small), 3, on_gpu.DIFFUSION_GOALS) for side in (512, 1024)]
    yield on_gpu.half_in_vram(TITLE, flux(directory, small), cases)
