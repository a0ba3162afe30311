"""A real mixture of experts in 1 GB on the CPU, decoding along a real text."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import expert_cache, models, steps, targets
from benchmarks.contenders import ACCELERATE, HEADRACE, PLAIN
from benchmarks.spec import GB, MB, Case, Model, Workload

QUESTION = "How does a water mill work?"
ANSWER = (
    "A weir raises the level of the river, and a channel leads some of the water along the bank to the mill. There it "
    "falls into the buckets of a wheel, whose weight on one side makes it turn. Gears carry the motion to an upright "
    "shaft and speed it up, so that the upper stone spins above the lower one. Grain trickles in through a hole in the "
    "middle, is cut between the grooves, and leaves the rim as flour. The miller sets the pace with a sluice gate."
)


SETTLING, PASSES, ROUNDS = 32, 12, 2


def conversation() -> dict[str, Any]:
    """The arguments with which `steps.decode_along` decodes Granite's answer."""
    model = models.granite()
    return {"text": models.chat_tokens(model, QUESTION, ANSWER), "context": len(models.chat_tokens(model, QUESTION))}


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    model = models.random_qwen_moe(directory, 8, small) if small else models.granite()
    along = {"text": list(range(128)), "context": 16} if small else conversation()
    ram = 70 * MB if small else 1 * GB
    least_read = directory / f"least-read-{model.folder.name}-{ram}-{SETTLING}-{PASSES}x{ROUNDS}.txt"
    if not least_read.exists():
        least_read.write_text(str(_least_read(model, ram, **along)))
    sweeps = float(least_read.read_text()) / (model.nbytes - ram)
    goals = [targets.faster_than(6, "accelerate"), targets.share_of_limit(0.8)]
    goals += [targets.ram_over_budget(), targets.identical()]
    yield Workload(
        "A random mixture of experts" if small else "Granite 3.1 1B-A400M",
        model,
        [Case("A decoded token", partial(steps.decode_along, **along), PASSES, goals, sweeps, settling=SETTLING)],
        [PLAIN, ACCELERATE, HEADRACE],
        ram=ram,
        rounds=ROUNDS,
    )


def _least_read(model: Model, ram: int, text: list[int], context: int) -> float:
    """The bytes for each timed token that a cache of experts would read if it knew all the routing to come."""
    plain = model.import_class().from_pretrained(model.folder)
    layers = [module for name, module in plain.named_modules() if name.endswith(".experts")]
    picked = []
    for experts in layers:
        experts.register_forward_pre_hook(lambda _, args: picked.append(args[1]))
    timed = ROUNDS * (PASSES + 1)
    with torch.no_grad():
        plain(torch.tensor([text[: context + SETTLING + 1 + timed]]), logits_to_keep=1)
    count, layer_bytes = len(layers[0].down_proj), sum(weight.nbytes for weight in layers[0].parameters())
    expert_bytes, other_bytes = layer_bytes // count, model.nbytes - len(layers) * layer_bytes
    uses = expert_cache.numbered(torch.stack(picked, 1)[context:].numpy(), count)
    _, optimal = next(expert_cache.scores(uses, len(layers)))

    def misses(calls: int) -> float:
        hit_rate = expert_cache.replay(uses[:calls], optimal[:calls], (ram - other_bytes) // expert_bytes, True)
        return (1 - hit_rate) * uses[:calls].size

    return (misses(len(uses)) - misses((SETTLING + 1) * len(layers))) * expert_bytes / timed
