"""SmolLM2-1.7B on the CPU: as Q4_K_M in RAM beside llama.cpp, and as Q4_K_M and fp8 in 0.6 GB beside its bf16 form."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import conversions, llamacpp, models, steps, targets
from benchmarks.contenders import HEADRACE
from benchmarks.results import Outcome
from benchmarks.spec import MB, Case, Gguf, Target, Workload


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    bf16 = models.smollm(small)
    q4_k_m, fp8 = conversions.smollm_q4_k_m(directory, small), conversions.smollm_fp8(directory, small)
    yield _in_ram(q4_k_m)
    for form, model, factor in [("Q4_K_M", q4_k_m, 4), ("fp8", fp8, 2)]:
        goals = [
            targets.faster_than(factor, "bf16"),
            Target("held within 5% of the packed size", _held),
            Target("read at most 5% more than the plan's packed bytes", _moved),
        ]
        yield Workload(
            f"SmolLM2 as {form}, streamed",
            model,
            [Case("A decoded token", partial(steps.decode, context=2), 4, goals)],
            [replace(HEADRACE, name="bf16", model=bf16), HEADRACE],
            ram=(90 if small else 600) * MB,
            rounds=2,
            reference="bf16",
            exact=False,
        )


def _in_ram(model: Gguf) -> Workload:
    contenders, goals = [*llamacpp.in_ram(model), HEADRACE], [targets.faster_than_peers(0.65)]
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        contenders.append(replace(HEADRACE, name="avx2", load=_load_for_avx2, note="headrace, with kernels for AVX2."))
    token = Case("A decoded token", steps.decode, 8, [*goals, targets.other_within(1.5, "avx2")])
    batches = [
        Case(f"{rows} rows", partial(steps.decode, context=2, batch=rows), 2, [targets.time_of(factor, token.name)])
        for rows, factor in [(8, 2), (32, 5)]
    ]
    prompt = partial(steps.prompt, tokens=256)
    cases = [token, *batches, Case("A 256-token prompt", prompt, 1, [targets.faster_than_peers(1.2)], long=True)]
    return Workload("SmolLM2 as Q4_K_M", model, cases, contenders, reference=llamacpp.NAME, exact=False)


def _load_for_avx2(workload: Workload, scratch: Path) -> torch.nn.Module:
    """The kernels are compiled for whatever CPU llvmlite reports."""
    import llvmlite.binding as llvm

    llvm.get_host_cpu_name = lambda: "haswell"
    llvm.get_host_cpu_features = lambda: llvm.FeatureMap(avx2=True, fma=True, f16c=True)
    return HEADRACE.load(workload, scratch)


def _planned(outcome: Outcome) -> dict[str, int]:
    import headrace

    if "headrace" not in outcome.samples:
        raise KeyError("headrace")
    workload = outcome.run.workload
    return headrace.plan(workload.model.source, device="cpu", ram=workload.ram).bytes_by_tier()


def _held(outcome: Outcome) -> tuple[str, bool]:
    excess = sum(_planned(outcome).values()) / outcome.run.workload.model.nbytes - 1
    return f"{excess:+.1%}", excess <= 0.05


def _moved(outcome: Outcome) -> tuple[str, bool]:
    excess = outcome.samples["headrace"].read_per_pass / _planned(outcome)["disk"] - 1
    return f"{excess:+.1%}", excess <= 0.05
