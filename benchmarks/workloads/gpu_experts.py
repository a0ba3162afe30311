"""A random Qwen3-30B-A3B in Q4_K_M in 8 GB of VRAM, with the rest in RAM: experts computed on the CPU, or uploaded."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import on_gpu, random_gguf, steps, targets
from benchmarks.contenders import HEADRACE
from benchmarks.spec import GB, Case, Workload
from benchmarks.workloads.moe_big import NOTE


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    on_gpu.require(small)
    shape = on_gpu.tiny(random_gguf.QWEN3_30B_A3B) if small else random_gguf.QWEN3_30B_A3B
    model = random_gguf.random_gguf(directory, shape)
    contenders = [
        replace(HEADRACE, name="plain", load=_all_in_vram, note="headrace, with the whole model in VRAM."),
        replace(HEADRACE, name="uploaded", load=partial(HEADRACE.load, cpu_experts=False), note="`cpu_experts=False`."),
        replace(HEADRACE, note=NOTE),
    ]
    goals = [targets.faster_than(1, "uploaded")]
    cases = [
        Case("A decoded token", steps.decode_along, 8, goals, sweeps=0, settling=16),
        Case("A 256-token prompt", partial(steps.prompt, tokens=16 if small else 256), 1, goals, sweeps=0),
    ]
    vram = model.nbytes * 2 // 3 if small else 8 * GB
    yield Workload("A random Qwen3-30B-A3B in Q4_K_M", model, cases, contenders, vram=vram, rounds=2, exact=False)


def _all_in_vram(workload: Workload, scratch: Path) -> torch.nn.Module:
    return HEADRACE.load(replace(workload, vram=on_gpu.room_for(workload.model)), scratch)
