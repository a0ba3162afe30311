"""What the parts of the GPU benchmark share. With --small and no GPU they are rehearsed on a simulated one."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from benchmarks import gpu, targets
from benchmarks.contenders import GROUP_OFFLOAD, HEADRACE, PLAIN
from benchmarks.mmgp_peer import MMGP
from benchmarks.spec import GB, Case, Model, Workload

if TYPE_CHECKING:
    from benchmarks.random_gguf import Shape

REHEARSAL = "**The GPU is simulated, so these figures mean nothing.** Triton and mmgp need a real one, and are skipped."
DIFFUSION_GOALS = [
    targets.share_of_limit(),
    targets.faster_than_peers(2),
    targets.ram_against(0.5, GROUP_OFFLOAD.name),
    targets.identical(),
]


def require(small: bool, *libraries: str) -> None:
    """Begins a part, before transformers is imported."""
    # Or it would fetch kernels from the hub for some contenders, whose outputs would then differ.
    os.environ["USE_HUB_KERNELS"] = "0"
    if gpu.is_simulated():
        if not small:
            sys.exit("There is no CUDA device. With --small, the benchmark is rehearsed on a simulated GPU.")
        print(REHEARSAL, end="\n\n", flush=True)
    if missing := [name for name in libraries if importlib.util.find_spec(name) is None]:
        sys.exit(f"This benchmark needs {' and '.join(missing)}.")


def room_for(model: Model) -> int:
    """The VRAM in which all of the model stays on the device."""
    return model.nbytes + 4 * GB


def tiny(shape: "Shape") -> "Shape":
    """For a rehearsal."""
    experts = {"experts": 16, "experts_used": 2} if shape.experts else {}
    return replace(shape.small(), hidden=512, inner=256, heads=4, kv_heads=2, vocabulary=512, **experts)


def brief(workload: Workload) -> Workload:
    """For a rehearsal: one round of one pass."""
    cases = [replace(case, passes=1, settling=min(case.settling, 1)) for case in workload.cases]
    return replace(workload, cases=cases, rounds=1)


def half_in_vram(title: str, model: Model, cases: Sequence[Case]) -> Workload:
    """A diffusion model beside diffusers' own offloading and mmgp's."""
    contenders = [PLAIN, GROUP_OFFLOAD, *[MMGP] * (not gpu.is_simulated()), HEADRACE]
    return Workload(title, model, cases, contenders, vram=model.nbytes // 2, rounds=2)
