"""A draft's logits become a guess at the token that the model will choose.

When sampling, the draft looks ahead at the random numbers that the model is going to draw, and samples with those. The
model then samples just as it would alone. Where the two agree on the probabilities, they agree on the token.
"""

import bisect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

_STATELESS = (
    transformers.RepetitionPenaltyLogitsProcessor,
    transformers.TemperatureLogitsWarper,
    transformers.TopKLogitsWarper,
    transformers.TopPLogitsWarper,
    transformers.MinPLogitsWarper,
)
"""Any other processor may count its calls, so it sees only the model's own logits."""
_LEADS = (0.2, 0.5, 1.0, 2.0, 3.5)
"""A guess's grade is how many of these its logit is ahead of the runner-up's."""


class Guess(NamedTuple):
    token: int
    grade: int


Pick = Callable[[list[int], Tensor], Guess]
"""Given the tokens so far, and a draft's logits for the next."""


class Choosing:
    """How the model's tokens are chosen. Without a `generator`, sampling uses that of the device."""

    def __init__(
        self, processors: Iterable[Any], samples: bool, device: torch.device, generator: torch.Generator | None = None
    ) -> None:
        self._processors = [processor for processor in processors if type(processor) in _STATELESS]
        self._samples, self._device, self._generator = samples, device, generator

    def foresee(self) -> Pick:
        """For one round's guesses, in their order."""
        generator = torch.Generator(self._device).set_state(self._random_state()) if self._samples else None

        def pick(tokens: list[int], logits: Tensor) -> Guess:
            scores = logits[None].to(self._device, torch.float32)
            input_ids = torch.tensor([tokens], device=self._device) if self._processors else None
            for processor in self._processors:
                scores = processor(input_ids, scores)
            if generator is not None:  # `multinomial` takes the largest probability over exponential noise.
                scores = scores - torch.empty_like(scores).exponential_(generator=generator).log()
            best, runner_up = scores[0].topk(2).values.tolist()
            return Guess(int(scores.argmax()), bisect.bisect(_LEADS, best - runner_up))

        return pick

    def _random_state(self) -> Tensor:
        if self._generator is not None:
            return self._generator.get_state()
        if self._device.type == "cpu":
            return torch.get_rng_state()
        return torch.get_device_module(self._device).get_rng_state(self._device)  # type: ignore[no-any-return]
