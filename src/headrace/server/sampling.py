"""How one request's tokens are chosen. In a batch, a request draws the numbers that `generate` would give it alone."""

import secrets
from functools import cached_property
from typing import Any

import torch
import transformers

from headrace.errors import OptionError
from headrace.generation.writer import sampling
from headrace.integrations.transformers.drafting.guessing import Choosing
from headrace.server.schema import TextBody

_DEFAULTS = {"repetition_penalty": 1.0, "do_sample": False, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
"""What `generate` takes where a model's config is silent."""
_NO_MATTER = {"bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens", "use_cache"}
_NO_MATTER |= {"cache_implementation", "transformers_version", "_from_model_config"}


def is_plain(generation_config: Any) -> bool:
    """Whether a model's config asks for nothing that only `generate` does, such as beams."""
    settings = generation_config.to_diff_dict()
    asked = {name for name, value in settings.items() if value and (name, value) != ("num_beams", 1)}
    return asked <= _DEFAULTS.keys() | _NO_MATTER


class Sampling:
    def __init__(self, body: TextBody, model: Any) -> None:
        self._body, self._model = body, model
        top_k = None if body.top_k is None else max(body.top_k, 0)
        self.settings = sampling(body.temperature, top_p=body.top_p, top_k=top_k, min_p=body.min_p)
        """For `generate`."""
        if body.repetition_penalty is not None:
            self.settings["repetition_penalty"] = body.repetition_penalty
        self.is_seeded = body.seed is not None
        self.seed = secrets.randbits(63) if body.seed is None else body.seed % 2**64
        check_tokens(list(body.logit_bias), model, "logit_bias")

    def penalties(self, prompt_length: int) -> list[Any]:
        """OpenAI's, which transformers lacks, as logits processors."""
        body = self._body

        def penalise(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            written = input_ids[:, prompt_length:]
            counts = torch.zeros_like(scores).scatter_add_(1, written, scores.new_ones(written.shape))
            scores = scores - body.frequency_penalty * counts - body.presence_penalty * (counts > 0)
            scores[:, list(body.logit_bias)] += scores.new_tensor(list(body.logit_bias.values()))
            return scores

        return [penalise] if body.frequency_penalty or body.presence_penalty or body.logit_bias else []

    def _value(self, name: str) -> Any:
        value = self.settings.get(name, getattr(self._model.generation_config, name))
        return _DEFAULTS[name] if value is None else value

    @cached_property
    def _warpers(self) -> list[Any]:
        kinds = {
            "temperature": (transformers.TemperatureLogitsWarper, 1),
            "top_k": (transformers.TopKLogitsWarper, 0),
            "top_p": (transformers.TopPLogitsWarper, 1),
            "min_p": (transformers.MinPLogitsWarper, 0),
        }
        return [kind(self._value(name)) for name, (kind, neutral) in kinds.items() if self._value(name) != neutral]

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(self._model.device).manual_seed(self.seed)

    def _all_penalties(self, prompt_length: int) -> list[Any]:
        penalty = float(self._value("repetition_penalty"))
        repetition = [] if penalty == 1 else [transformers.RepetitionPenaltyLogitsProcessor(penalty)]
        return repetition + self.penalties(prompt_length)

    def for_draft(self) -> Choosing:
        samples = self._value("do_sample")
        processors = self._all_penalties(0) + (self._warpers if samples else [])
        return Choosing(processors, samples, self._model.device, self._generator)

    def choose(self, logits: torch.Tensor, tokens: list[int], prompt_length: int) -> int:
        scores, processors = logits[None].float(), self._all_penalties(prompt_length)
        input_ids = torch.tensor([tokens], device=scores.device) if processors else None
        for processor in processors + (self._warpers if self._value("do_sample") else []):
            scores = processor(input_ids, scores)
        if not self._value("do_sample"):
            return int(scores.argmax())
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._generator))


def check_tokens(tokens: list[int], model: Any, what: str) -> None:
    """One that the model lacks would end the pass for everyone, and on a GPU all passes after it."""
    size = model.get_input_embeddings().weight.shape[0]
    if tokens and not 0 <= min(tokens) <= max(tokens) < size:
        raise OptionError(f"{what} has a token that the model does not know. Its tokens go from 0 to {size - 1}.")
