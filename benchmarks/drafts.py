"""SmolLM2-1.7B with each kind of draft: tokens for each pass, and speed against no draft in the same budget.

Times are those after the first token. An answer is right if, in one pass of the full model over it, no other token is
ahead of its own by more than rounding.
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

import headrace
from benchmarks import machine, models
from benchmarks.checks import Check, Settings, main, ms, timed
from benchmarks.contenders import ACCELERATE
from benchmarks.slow_disk import throttled
from benchmarks.spec import GB, MB
from benchmarks.workloads import draft as with_small_model
from headrace.integrations.transformers.dense_products import ByKernels

SLOW = 2 * GB
ROUNDING = 0.26
"""Two steps of bfloat16 at the size of these logits."""
PASSAGE = (
    "The ferry to the island leaves at a quarter past seven, except on public holidays, when there is no crossing "
    "before noon. Passengers with bicycles should board first and leave them on the lower deck. Tickets bought on "
    "the quay cost two euros more than those ordered online, and cannot be returned once the ramp is up."
)
FUNCTION = """def total(orders, rate):
    result = 0
    for order in orders:
        if order.is_cancelled or order.quantity <= 0:
            continue
        price = order.quantity * order.unit_price
        result += price + price * rate
    return round(result, 2)"""
PROMPTS = {
    "prose": with_small_model.QUESTION,
    "code": "Write a Python function that merges two sorted lists.",
    "quoting": f"Repeat this passage word for word:\n\n{PASSAGE}",
    "editing": f"Rename `rate` to `tax` in this function. Answer with the code only.\n\n```python\n{FUNCTION}\n```",
}


class Answer(NamedTuple):
    tokens: torch.Tensor
    count: int
    per_pass: float
    seconds: float
    """For a token."""


def answer(model: Any, prompt: list[int], count: int, files: list[Path]) -> Answer:
    ends = []

    def after_pass(*_: object) -> None:
        machine.drop_cache(files)
        ends.append(time.perf_counter())

    with model.register_forward_hook(after_pass):
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    count = tokens.shape[1] - len(prompt)
    return Answer(tokens, count, (count - 1) / (len(ends) - 1), (ends[-1] - ends[0]) / (count - 1))


@torch.no_grad()
def is_right(model: Any, given: Answer) -> bool:
    with ByKernels():
        logits = model(given.tokens[:, :-1], logits_to_keep=given.count).logits[0].float()
    chosen = logits.gather(1, given.tokens[0, -given.count :, None])[:, 0]
    return bool((logits.amax(1) - chosen <= ROUNDING).all())


def checks(settings: Settings) -> Iterator[Check]:
    big, small = models.smollm(settings.small), models.smollm(small=True)
    scale, count = (8, 16) if settings.small else (1, 64)
    prompts = {name: models.chat_tokens(big, text) for name, text in PROMPTS.items()}

    def load(ram: int, draft: Any = None) -> Any:
        return headrace.from_pretrained(big.folder, device="cpu", ram=ram // scale, draft=draft)

    def alone(ram: int) -> float:
        """The time for a token does not depend on the text. The first passes settle the plan."""
        answer(model := load(ram), prompts["prose"][:2], 3, big.files)
        return answer(model, prompts["prose"][:2], 9, big.files).seconds

    def check(case: str, model: Any, prompt: str, rate: int | None, plain: float, least: tuple[float, float]) -> Check:
        with throttled(rate) if rate else nullcontext():
            given = answer(model, prompts[prompt], count, big.files)
        speed, (least_per_pass, least_speed) = plain / given.seconds, least
        return Check(
            f"{case}, {prompt}" + (f", at {rate // GB} GB/s" if rate else ""),
            f"{given.per_pass:.1f} tokens a pass; {ms(given.seconds)} a token, {speed:.2f}× no draft ({ms(plain)})",
            (f"{least_per_pass} tokens a pass; " if least_per_pass else "") + f"{least_speed}×",
            given.per_pass >= least_per_pass and speed >= least_speed,
            is_right(model, given),
        )

    for name, rate, speed in ("self at full speed", None, 3), ("self on a slow disk", SLOW, 5):
        if settings.wants(name):
            with throttled(rate) if rate else nullcontext():
                plain = alone(1300 * MB)
            model = load(1300 * MB, "self")
            answer(model, prompts["prose"], 8, big.files)  # Compiles kernels.
            for prompt in "prose", "code":
                yield check("self in 1.3 GB", model, prompt, rate, plain, (6, speed))
            del model
    if settings.wants("lookup") or settings.wants("135M"):
        no_draft = alone(GB)
    if settings.wants("lookup"):
        model = load(GB, "lookup")
        for prompt, least in {"quoting": (5, 1), "editing": (5, 1), "prose": (0, 0.95)}.items():
            yield check("lookup in 1 GB", model, prompt, None, no_draft, least)
        del model
    if settings.wants("135M") and not settings.small:
        paired = load(GB, small.folder)
        yield check("135M in 1 GB", paired, "prose", None, no_draft, (0, 1))
        workload = next(with_small_model.workloads(settings.dir, small=False))
        ours, given = timed(lambda: answer(paired, prompts["prose"], count // 2, big.files))
        with tempfile.TemporaryDirectory(dir=settings.dir) as scratch:
            peer = with_small_model.assisted(ACCELERATE.load, small, workload, Path(scratch))
            theirs, _ = timed(lambda: answer(peer, prompts["prose"], count // 2, big.files))
        yield Check(  # Its first pass checks a draft along with the prompt, so whole calls are compared.
            f"135M in 1 GB, prose, a prompt and {count // 2} tokens",
            f"{ms(ours)}, {theirs / ours:.2f}× accelerate with the same draft ({ms(theirs)})",
            "3×",
            theirs >= 3 * ours,
            is_right(paired, given),
        )


if __name__ == "__main__":
    main("drafts", checks, verdict="Right")
