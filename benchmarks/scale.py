"""Whether loading and planning grow in proportion: to 50,000 tensors, 100 shards and 1,000 small blocks."""

import gc
from collections.abc import Iterator
from functools import partial

import torch

import headrace
from benchmarks import models
from benchmarks.checks import Check, Settings, main, ms, timed
from benchmarks.subjects import Subject

GROWTH = 4
SLACK = 1.3
SHAPES = {  # The layers of the larger model, and what makes it.
    "50,000 tensors": (128, partial(models.random_qwen_moe, small=True)),
    "100 shards": (100, partial(models.narrow_llama, sharded=True)),
    "1,000 blocks": (1000, models.narrow_llama),
}


def stages(subject: Subject) -> tuple[dict[str, tuple[float, float | None]], bool]:
    """The seconds of headrace and of the plain model for each stage, and whether their outputs are equal."""
    budget = subject.model.nbytes // 4

    def passes(model: torch.nn.Module) -> torch.Tensor:
        step = subject.inputs.first(model, "cpu")
        return torch.stack([step() for _ in range(3)])  # Plans are reviewed after the first two.

    gc.collect()
    planning, _ = timed(lambda: headrace.plan(subject.model.folder, device="cpu", ram=budget))
    loading, running, outputs = [], [], []
    for load in partial(subject.offloaded, budget), subject.plain:
        seconds, model = timed(load)
        loading.append(seconds)
        seconds, output = timed(partial(passes, model))
        running.append(seconds)
        outputs.append(output)
        del model
    return {"`plan`": (planning, None), "loading": (*loading,), "three passes": (*running,)}, torch.equal(*outputs)


def checks(settings: Settings) -> Iterator[Check]:
    stages(Subject("imports", models.narrow_llama(settings.dir, 8)))
    for name, (layers, make) in SHAPES.items():
        if not settings.wants(name):
            continue
        layers //= 4 if settings.small else 1
        sizes = [Subject(name, make(settings.dir, count)) for count in (layers // GROWTH, layers)]
        rounds = [[stages(subject) for subject in sizes] for _ in range(settings.rounds)]
        identical = all(same for pair in rounds for _, same in pair)
        for stage in rounds[0][0][0]:
            (less, _), (more, plain) = (min(times[stage] for times, _ in size) for size in zip(*rounds, strict=True))
            beside = f", plain {ms(plain)}" if plain else ""
            yield Check(
                f"{name}, {stage}",
                f"{more / less:.1f}×: {ms(more)}{beside}",
                f"at most {GROWTH * SLACK:g}× the time for a quarter",
                more / less <= GROWTH * SLACK,
                identical,
            )


if __name__ == "__main__":
    main("scale", checks)
