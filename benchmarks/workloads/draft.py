"""SmolLM2-1.7B in 1 GB on the CPU, with SmolLM2-135M as its draft."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import models, steps, targets
from benchmarks.contenders import ACCELERATE, HEADRACE, PLAIN
from benchmarks.spec import GB, MB, Case, Model, Workload

QUESTION = "Explain how a water mill turns grain into flour."


def assisted(load: Callable[..., torch.nn.Module], draft: Model, workload: Workload, scratch: Path) -> torch.nn.Module:
    model = load(workload, scratch)
    model.generate = partial(model.generate, assistant_model=PLAIN.load(replace(workload, model=draft), scratch))
    return model


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    model, draft, tokens = models.smollm(small), models.smollm(small=True), 8 if small else 40
    step = partial(steps.generate, text=models.chat_tokens(model, QUESTION), tokens=tokens)
    goals = [targets.faster_than(3, "accelerate"), targets.faster_than(1, "no-draft"), targets.ram_over_budget()]
    rounding = "drafts of other lengths round differently, so its text may differ from plain's."
    yield Workload(
        "SmolLM2 with a draft",
        model,
        [Case("A generated token", step, 1, goals, sweeps=0, tokens=tokens)],
        [
            replace(PLAIN, load=partial(assisted, PLAIN.load, draft)),
            replace(PLAIN, name="no-draft", same_output=False, note="plain without the draft."),
            replace(
                ACCELERATE, load=partial(assisted, ACCELERATE.load, draft), note="its draft is outside the budget."
            ),
            replace(HEADRACE, load=partial(HEADRACE.load, draft=draft.folder), note=rounding),
        ],
        ram=420 * MB if small else 1 * GB,
        rounds=2,
    )
