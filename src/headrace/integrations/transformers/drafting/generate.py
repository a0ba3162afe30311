"""Makes one model's `generate` use its draft. transformers prepares the call, and only its loop is replaced."""

import functools
import inspect
import weakref
from contextvars import ContextVar
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

from headrace.errors import OptionError
from headrace.integrations.transformers.caches import most_positions, stable_length
from headrace.integrations.transformers.drafting.contexts import CacheContext, cache_argument
from headrace.integrations.transformers.drafting.guessing import Choosing
from headrace.integrations.transformers.drafting.speculation import ATTRIBUTE, Draft, Speculation, draft_of
from headrace.runtime.engine import ANCHOR

REPEATABLE = {"num_assistant_tokens_schedule": "heuristic_transient"}
"""The setting with which a draft's length does not follow the clock. Passes of other lengths round differently."""

_SERVED = ("logits_processor", "stopping_criteria", "streamer", "tokenizer", "use_cache", "logits_to_keep")
_length: ContextVar[int | None] = ContextVar("length", default=None)
"""The number of guesses that the running call asks for. By the time of the loop, transformers has put in a default."""


def install(model: Any, draft: Draft) -> None:
    """Lasts as long as the model stays under its present engine."""
    vars(model)[ATTRIBUTE] = draft
    model.__class__ = _with_draft(model.__class__)
    weakref.finalize(vars(model)[ANCHOR], _uninstall, weakref.ref(model))


def _uninstall(reference: weakref.ref[Any]) -> None:
    if (model := reference()) is not None and vars(model).pop(ATTRIBUTE, None):
        model.__class__ = type(model).__base__


@functools.cache
def _with_draft(cls: Any) -> type:
    """A subclass of the same name. A `generate` set on the instance would either keep it from being freed, or, holding
    it weakly, lose it in `from_pretrained(...).generate(...)`."""

    @functools.wraps(cls.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(GenerationMixin.generate).bind(self, *args).arguments | kwargs
        configs = given.get("generation_config"), self.generation_config
        asked = given.get("num_assistant_tokens"), *(getattr(own, "num_assistant_tokens", None) for own in configs)
        length = 0 if "assistant_model" in given else next((count for count in asked if count is not None), None)
        if length is not None and not (isinstance(length, Real) and length % 1 == 0 and float(length) >= 0):
            raise OptionError(f"num_assistant_tokens must be a whole number, 0 or more, not {length!r}.")
        earlier = _length.set(None if length is None else int(float(length)))
        try:
            return cls.generate(self, *args, **kwargs)
        finally:
            _length.reset(earlier)

    def sample(self: Any, input_ids: Tensor, **arguments: Any) -> Any:
        draft = draft_of(self)
        if draft is None or _length.get() == 0 or not _can_speculate(self, input_ids, **arguments):
            return cls._sample(self, input_ids, **arguments)
        return _decode(self, draft, input_ids, **arguments)

    def reduce(self: Any, protocol: int) -> Any:
        return object.__new__, (cls,), self.__getstate__()

    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type(cls.__name__, (cls,), {**names, "generate": generate, "_sample": sample, "__reduce_ex__": reduce})


def _can_speculate(model: Any, input_ids: Tensor, generation_config: Any, **arguments: Any) -> bool:
    """Whether the call is for one sequence of plain tokens, in an ordinary cache."""
    config, length = generation_config, input_ids.shape[1]
    cache = arguments.pop(cache_argument(model) or "", None)
    if len(input_ids) != 1 or type(cache) is not DynamicCache or cache.offloading or not config.use_cache:
        return False
    if config.output_attentions or config.output_hidden_states or config.prefill_chunk_size:
        return False
    if config.guidance_scale not in (None, 1) or config.max_length > stable_length(model) or _adds_a_prompt(model):
        return False
    positions = torch.arange(length)
    usual = {"attention_mask": 1, "position_ids": positions, "token_type_ids": 0, "mm_token_type_ids": 0}
    for name, value in arguments.items():
        if name in usual and value is not None:
            if value.shape[-1] != length or (value.cpu() != usual[name]).any():
                return False
        elif name not in _SERVED and (isinstance(value, Tensor) or value):
            return False
    return bool(cache.get_seq_length() < length == getattr(config, "_mask_length", length))


def _adds_a_prompt(model: Any) -> bool:
    """peft's prompt tuning does so while it prepares each pass's inputs."""
    preparer = getattr(model.prepare_inputs_for_generation, "__self__", None)
    return bool(getattr(getattr(preparer, "active_peft_config", None), "is_prompt_learning", False))


def _decode(
    model: Any,
    draft: Draft,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    streamer: Any = None,
    **arguments: Any,
) -> Any:
    config, cache_name = generation_config, cache_argument(model) or ""
    cache, tokens = arguments[cache_name], input_ids[0].tolist()
    all_scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    all_logits: Any = () if config.return_dict_in_generate and config.output_logits else None

    def choose(row: Tensor) -> bool:
        nonlocal input_ids, all_scores, all_logits
        logits = row[None].to(input_ids.device, torch.float32, copy=True)
        scores = logits_processor(input_ids, logits)
        all_scores = None if all_scores is None else (*all_scores, scores)
        all_logits = None if all_logits is None else (*all_logits, logits)
        token = torch.multinomial(scores.softmax(-1), 1)[0] if config.do_sample else scores.argmax(-1)
        input_ids = torch.cat([input_ids, token[None]], -1)
        tokens.append(int(token))
        is_done = bool(stopping_criteria(input_ids, all_scores))
        if streamer is not None:
            streamer.put(token.cpu())
        return is_done

    choosing = Choosing(logits_processor, bool(config.do_sample), input_ids.device)
    repeatable = all(getattr(config, name) == value for name, value in REPEATABLE.items())
    speculation = Speculation(model, draft, choosing, _length.get(), repeatable)
    context = CacheContext(cache, int(cache.get_seq_length()))
    end = min(config.max_length, most_positions(model))
    while not speculation.advance(tokens, context, end - len(tokens) - 1, choose):
        pass
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return input_ids
    return GenerateDecoderOnlyOutput(sequences=input_ids, scores=all_scores, logits=all_logits, **{cache_name: cache})
