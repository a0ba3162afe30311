"""Mixtures of experts in Q4_K_M beside llama.cpp: Granite in RAM, and a random Qwen3-30B-A3B with 8 and 15 GB free."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import conversions, llamacpp, machine, models, steps, targets
from benchmarks.contenders import HEADRACE
from benchmarks.random_gguf import QWEN3_30B_A3B, random_gguf
from benchmarks.spec import GB, Case, Workload
from benchmarks.workloads import moe, moe_big

PROMPT = Case("A 256-token prompt", partial(steps.prompt, tokens=256), 3, [targets.faster_than_peers(2)], long=True)


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    beside_llama_cpp = partial(Workload, reference=llamacpp.NAME, exact=False)
    if not small:
        model = conversions.to_q4_k_m(models.granite(), directory, "granite-1b-a400m")
        step = partial(steps.decode_along, **moe.conversation())
        cases = [Case("A decoded token", step, 16, [targets.faster_than_peers(0.4)], sweeps=0, settling=4)]
        yield beside_llama_cpp("Granite 3.1 1B-A400M as Q4_K_M", model, cases, [*llamacpp.in_ram(model), HEADRACE])

    model = random_gguf(directory, QWEN3_30B_A3B.small() if small else QWEN3_30B_A3B)
    for free, factor, other_cases in [(8 * GB, 8, [PROMPT]), (15 * GB, 3.5, [])]:
        token = Case("A decoded token", steps.decode_along, 12, [targets.faster_than_peers(factor)], 0, settling=4)
        yield beside_llama_cpp(
            "A random Qwen3-30B-A3B as Q4_K_M",
            model,
            [token, *other_cases],
            [llamacpp.beyond_ram(model), replace(HEADRACE, note=moe_big.NOTE)],
            free=machine.nearly_all_free_ram() if small else free,
            rounds=1,
            in_turn=True,
        )
