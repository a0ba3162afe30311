"""Makes one model's `generate` use a draft, through transformers' own assisted generation."""

import functools
import inspect
import time
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import GenerationMixin, StoppingCriteriaList

from headrace.integrations.transformers.pacing import Pace, Round
from headrace.runtime.engine import ANCHOR

_DRAFT = "_headrace_draft"
_SERVED_ARGUMENTS = {
    "self",
    "inputs",
    "input_ids",
    "attention_mask",
    "token_type_ids",
    "generation_config",
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "streamer",
    "tokenizer",
}
_SERVED_SETTINGS: dict[str, list[Any]] = {
    "num_beams": [1],
    "num_return_sequences": [1],
    "use_cache": [True],
    "cache_implementation": ["dynamic", "hybrid"],
    "guidance_scale": [1],
    "penalty_alpha": [0],
    "use_mtp": [False],
    "token_healing": [False],
    "stop_strings": [],
    "dola_layers": [],
    "prefill_chunk_size": [],
    "prompt_lookup_num_tokens": [],
    "assistant_early_exit": [],
}
"""The values, besides None, with which a call can use the draft."""


@dataclass
class _Draft:
    model: Any
    pace: Pace = field(default_factory=Pace)

    def __reduce__(self) -> Any:
        return type(None), ()  # A copy of the big model has a budget of its own, and no draft in it.


def install(model: Any, draft: Any) -> None:
    """Lasts as long as the model stays under its present engine."""
    vars(model)[_DRAFT] = _Draft(draft)
    model.__class__ = _with_draft(model.__class__)
    weakref.finalize(vars(model)[ANCHOR], _uninstall, weakref.ref(model))


def _uninstall(reference: weakref.ref[Any]) -> None:
    if (model := reference()) is not None and vars(model).pop(_DRAFT, None):
        model.__class__ = type(model).__base__


def has_draft(model: Any) -> bool:
    return vars(model).get(_DRAFT) is not None


@functools.cache
def _with_draft(cls: Any) -> type:
    """A subclass of the same name. A `generate` set on the instance would either keep it from being freed, or, holding
    it weakly, lose it in `from_pretrained(...).generate(...)`."""

    @functools.wraps(cls.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if has_draft(self) and "assistant_model" not in kwargs:
            call = _Call(self, args, kwargs)
            if call.is_served_by((draft := vars(self)[_DRAFT]).model):
                kwargs["assistant_model"] = _Assistant(draft, call.setting("num_assistant_tokens"))
        return cls.generate(self, *args, **kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        return object.__new__, (cls,), self.__getstate__()

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type(cls.__name__, (cls,), {**names, "generate": generate, "__reduce_ex__": reduce})


class _Call:
    """The arguments of one call of `generate`."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._given = inspect.signature(GenerationMixin.generate).bind(model, *args).arguments | kwargs
        self._configs = [self._given.get("generation_config"), model.generation_config]

    def setting(self, name: str) -> Any:
        values = (getattr(config, name, None) for config in self._configs)
        return self._given.get(name, next((value for value in values if value is not None), None))

    def is_served_by(self, draft: Any) -> bool:
        """One sequence of tokens, with nothing that the draft cannot share, such as a cache or an image."""
        others = {name for name, value in self._given.items() if value is not None} - _SERVED_ARGUMENTS
        tokens = self._given.get("input_ids", self._given.get("inputs"))
        if tokens is None or len(tokens) != 1 or not all(hasattr(self._configs[-1], name) for name in others):
            return False
        config = draft.config.get_text_config(decoder=True)
        if not getattr(config, "rope_parameters", None):  # A table of positions has an end.
            longest = max(tokens.shape[-1] + (self.setting("max_new_tokens") or 20), self.setting("max_length") or 0)
            if longest > getattr(config, "max_position_embeddings", longest):
                return False
        return all(self.setting(name) in (None, *values) for name, values in _SERVED_SETTINGS.items())


class _Assistant:
    """Stands for the draft during one call. transformers asks it to generate once a round, which shows all that a
    `Pace` needs: the time between two requests is the check, and the growth of the input is what was accepted."""

    def __init__(self, draft: _Draft, fixed_length: int | None) -> None:
        self._model, self._pace, self._fixed_length = draft.model, draft.pace, fixed_length
        self._confidences: list[float] = []
        self._rounds = self._length = 0
        self._started = self._ended = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def generate(self, input_ids: torch.Tensor, generation_config: Any, **kwargs: Any) -> Any:
        now, length = time.perf_counter(), input_ids.shape[-1]
        if self._rounds > 1:  # The first round's time is mostly the prompt's.
            accepted = length - self._length - 1
            self._pace.record(Round(self._confidences, accepted, self._ended - self._started, now - self._ended))
        self._rounds, self._length, self._started, self._confidences = self._rounds + 1, length, now, []
        # Settings beside a config would draw a warning. The threshold is transformers' own rule for stopping.
        kwargs = generation_config.update(**kwargs, assistant_confidence_threshold=0.0)
        output = self._model.generate(
            input_ids=input_ids,
            generation_config=generation_config,
            stopping_criteria=StoppingCriteriaList([self._is_long_enough]),
            **kwargs,
        )
        self._ended = time.perf_counter()
        return output

    def _is_long_enough(self, input_ids: torch.Tensor, scores: tuple[torch.Tensor, ...], **_: Any) -> torch.Tensor:
        self._confidences.append(scores[-1].softmax(-1)[0, input_ids[0, -1]].item())
        if self._fixed_length:
            enough = len(self._confidences) >= self._fixed_length
        else:
            enough = not self._pace.worth_another(self._confidences)
        return torch.tensor([enough], device=input_ids.device)
