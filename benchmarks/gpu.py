"""The benchmarks' GPU: CUDA's, or else the tests' simulated one, which a process installs when it first asks for it."""

import functools
import sys
from pathlib import Path
from typing import Any

import torch

SIMULATED_VRAM = 80 * 2**30  # Only what is allocated takes RAM.


def is_simulated() -> bool:
    return not torch.cuda.is_available()


@functools.cache
def device() -> str:
    if not is_simulated():
        return "cuda"
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import simgpu
    from simgpu import stand_ins

    simulated = simgpu.install()
    simgpu.reset(SIMULATED_VRAM)
    stand_ins.install()
    return simulated.type


@functools.cache
def api() -> Any:
    """`torch.cuda`, or the simulator's likeness of it."""
    return torch.get_device_module(device())
