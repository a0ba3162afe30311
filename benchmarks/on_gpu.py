"""What the parts of the GPU benchmark share. With --small and no GPU they are rehearsed on the CPU."""

import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from benchmarks import targets
from benchmarks.contenders import GROUP_OFFLOAD, HEADRACE, PLAIN
from benchmarks.mmgp_peer import MMGP
from benchmarks.spec import GB, Case, Model, Workload

if TYPE_CHECKING:
    from benchmarks.random_gguf import Shape

DIFFUSION_GOALS = [
    targets.share_of_limit(),
    targets.faster_than_peers(2),
    targets.ram_against(0.5, GROUP_OFFLOAD.name),
    targets.identical(),
]


def require(small: bool, *libraries: str) -> None:
    if not (small or torch.cuda.is_available()):
        sys.exit("There is no CUDA device. With --small, the benchmark is rehearsed on the CPU.")
    if missing := [name for name in libraries if importlib.util.find_spec(name) is None]:
        sys.exit(f"This benchmark needs {' and '.join(missing)}.")


def budgets(vram: int, ram: int | None = None) -> dict[str, int | None]:
    """A workload's `vram` and `ram`. In a rehearsal, RAM stands in for VRAM."""
    return {"vram": vram, "ram": ram} if torch.cuda.is_available() else {"ram": vram}


def room_for(model: Model) -> dict[str, int | None]:
    """Budgets in which all of the model stays on the device."""
    return budgets(model.nbytes + 4 * GB)


def tiny(shape: "Shape") -> "Shape":
    """For a rehearsal."""
    return replace(shape.small(), hidden=512, inner=256, heads=4, kv_heads=2)


def half_in_vram(title: str, model: Model, cases: Sequence[Case]) -> Workload:
    """A diffusion model beside diffusers' own offloading and mmgp's."""
    contenders = [PLAIN, GROUP_OFFLOAD, *[MMGP] * torch.cuda.is_available(), HEADRACE]
    return Workload(title, model, cases, contenders, rounds=2, **budgets(model.nbytes // 2))
