"""The bytes that a Wan reads with a step cache that runs one step in ten, beside those that it reads with none."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import diffusers
import torch

import headrace
from benchmarks import models
from benchmarks.checks import Check, Settings, main

PERIOD = 10
SLACK = 1.15
IRREGULAR = "FirstBlockCache, three steps in ten at random"

CACHES: dict[str, Callable[[int], object]] = {
    "FirstBlockCache": lambda steps: diffusers.FirstBlockCacheConfig(),
    IRREGULAR: lambda steps: diffusers.FirstBlockCacheConfig(),
    "MagCache": lambda steps: diffusers.MagCacheConfig(
        mag_ratios=[1.0] * steps, num_inference_steps=steps, max_skip_steps=PERIOD - 1, retention_ratio=0
    ),
    "TaylorSeer, lite": lambda steps: diffusers.TaylorSeerCacheConfig(PERIOD, 1, use_lite_mode=True),
    "TaylorSeer, attention only": lambda steps: diffusers.TaylorSeerCacheConfig(
        PERIOD, 1, cache_identifiers=[r"blocks\.\d+\.attn\d"]
    ),
}


@dataclass(frozen=True)
class Reads:
    """Shares of what the same steps take with no cache."""

    read: float
    needed: float
    """The blocks' weights that the plain model uses. The first block counts in every step."""
    identical: bool


def denoise(transformer: torch.nn.Module, steps: int, irregular: bool = False) -> torch.Tensor:
    """Guided steps on four tokens."""

    def decide(pipeline: object, step: int, timestep: object, tensors: dict) -> dict:
        """On random weights no threshold gives a chosen share of full steps, so it is moved for each step."""
        is_full = random.Random(step + 1).random() < 0.3 if irregular else (step + 1) % PERIOD == 0
        registry = getattr(transformer.blocks[0], "_diffusers_hook", None)
        for hook in registry.hooks.values() if registry else ():
            if hasattr(hook, "threshold"):
                hook.threshold = -1 if is_full else math.inf
        return tensors

    pipeline = diffusers.WanPipeline(None, None, None, diffusers.FlowMatchEulerDiscreteScheduler(), transformer)
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    embeddings = torch.randn(2, 1, 4, transformer.config.text_dim, generator=generator)
    return pipeline(
        prompt_embeds=embeddings[0],
        negative_prompt_embeds=embeddings[1],
        height=32,
        width=32,
        num_frames=1,
        num_inference_steps=steps,
        generator=generator,
        callback_on_step_end=decide,
        output_type="latent",
    ).frames


def _streamed(folder: Path, budget: int, steps: int, cache: str | None = None) -> tuple[torch.Tensor, float]:
    """The latents, and the bytes for a step. Filling the budget is left out, and learning the cache's ways is not."""
    transformer = headrace.from_pretrained(folder, device="cpu", ram=budget)
    with torch.no_grad():
        for _ in range(2):
            transformer(torch.zeros(1, 16, 1, 4, 4, dtype=transformer.dtype), torch.zeros(1), _no_text(transformer))
    if cache:
        transformer.enable_cache(CACHES[cache](steps))
    before = headrace.handle(transformer).stats().bytes_read
    latents = denoise(transformer, steps, cache == IRREGULAR)
    return latents, (headrace.handle(transformer).stats().bytes_read - before) / steps


def _no_text(transformer: torch.nn.Module) -> torch.Tensor:
    return torch.zeros(1, 4, transformer.config.text_dim, dtype=transformer.dtype)


def read_without_a_cache(folder: Path, budget: int) -> float:
    return _streamed(folder, budget, steps=3)[1]


def measure(folder: Path, budget: int, cache: str, steps: int, uncached: float, dtype: torch.dtype) -> Reads:
    plain = diffusers.WanTransformer3DModel.from_pretrained(folder, dtype=dtype)
    plain.enable_cache(CACHES[cache](steps))
    used = []
    later = [module for module in plain.blocks[1:].modules() if isinstance(module, torch.nn.Linear)]
    for module in later:
        module.register_forward_pre_hook(lambda module, _: used.append(module.weight.nbytes))
    expected = denoise(plain, steps, cache == IRREGULAR)
    share_of_later = sum(used) / (2 * steps * sum(module.weight.nbytes for module in later))
    first = 1 / len(plain.blocks)
    latents, read = _streamed(folder, budget, steps, cache)
    return Reads(read / uncached, first + (1 - first) * share_of_later, torch.equal(latents, expected))


def checks(settings: Settings) -> Iterator[Check]:
    model = models.random_wan(
        settings.dir, **({"heads": 2, "ffn": 704} if settings.small else {"heads": 8, "layers": 20, "ffn": 2816})
    )
    budget = model.nbytes * 2 // 5
    uncached = read_without_a_cache(model.folder, budget)
    for cache in filter(settings.wants, CACHES):
        reads = measure(model.folder, budget, cache, 3 * PERIOD, uncached, torch.bfloat16)
        target = SLACK * reads.needed
        measured = f"{reads.read:.1%} of the reads, for {reads.needed:.1%} of the blocks"
        yield Check(cache, measured, f"{target:.1%} of the reads", reads.read <= target, reads.identical)


if __name__ == "__main__":
    main("step_caches", checks)
