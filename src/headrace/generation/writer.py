"""One answer at a time through the model's own `generate`, with a long prompt in chunks and a known one skipped."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from transformers import BatchFeature, StoppingCriteriaList
from transformers.modeling_layers import GradientCheckpointingLayer

from headrace.errors import HeadraceError, OptionError
from headrace.generation.memory import Memory, MemoryFullError
from headrace.generation.prompts import Prompt
from headrace.generation.states import KeptCache

GREEDY = {"do_sample": False, "temperature": None, "top_p": None, "top_k": None, "min_p": None}
AHEAD = 256
"""Memory is claimed for so many tokens of an answer at a time."""
UNSETTLED = 16
"""The next turn may differ in so many of a prompt's last tokens: templates rewrite how an answer was opened."""

_ONE_PASS = GREEDY | {"max_new_tokens": 1, "min_new_tokens": None, "stop_strings": None}
_OWN_CACHE = ("prompt_lookup_num_tokens", "assistant_early_exit", "use_mtp", "token_healing", "guidance_scale")
"""Settings with which `generate` cannot go on from a cache."""


def sampling(temperature: float | None, **limits: float | None) -> dict[str, Any]:
    """Settings for `generate`. A temperature, or a limit such as `top_p`, asks for sampling, unless it is 0."""
    given = {name: value for name, value in limits.items() if value is not None}
    if (temperature is not None and temperature < 1e-4) or given.get("top_p") == 0:
        return dict(GREEDY)
    if temperature is None:
        return given | ({"do_sample": True} if given and given != {"top_p": 1} else {})
    return given | {"do_sample": True, "temperature": float(temperature)}


@contextmanager
def before_each_layer(model: Any, callback: Callable[[float], None]) -> Iterator[None]:
    """A pass can take minutes, and so can an encoder before it. `callback` gets the share of the decoder's layers that
    is done, and may raise to end the pass.
    """

    def layers_of(module: Any) -> list[Any]:
        return [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]

    decoder = layers_of(model.get_decoder())
    with ExitStack() as hooks:
        for layer in layers_of(model):
            done = decoder.index(layer) / len(decoder) if layer in decoder else 0
            hooks.enter_context(layer.register_forward_pre_hook(lambda *_, done=done: callback(done)))
        yield


class Chunk(NamedTuple):
    start: int
    end: int
    total: int


class Listener:
    """Follows one answer."""

    def on_tokens(self, tokens: list[int]) -> bool:
        """True ends the answer."""
        return False

    def wait_for_memory(self) -> bool:
        """True if some may have been freed."""
        return False


class Writer:
    def __init__(self, model: Any, memory: Memory, remembers: bool = True) -> None:
        self._model, self._memory, self._remembers = model, memory, remembers
        self._costs = memory.costs
        self.cached = 0
        """How many tokens of the last prompt had been computed before."""
        self.reading: Chunk | None = None
        """The part of a prompt that is being computed now."""

    def write(self, prompt: Prompt, limit: int, settings: Mapping[str, Any], listener: Listener) -> None:
        model, tokens, state = self._model, prompt.tokens, None

        def setting(name: str) -> Any:
            return settings.get(name, getattr(model.generation_config, name, None))

        streams = (setting("num_beams") or 1) == 1  # The best beam is known only at the end.
        continues = (
            streams
            and not (prompt.media or model.config.is_encoder_decoder)  # The tokens of all images are alike.
            and setting("use_cache") is not False
            and not (settings.get("cache_implementation") or any(map(setting, _OWN_CACHE)))
            and len(tokens) + limit <= self._costs.stable_length
            and (len(tokens) > self._memory.chunk(len(tokens)) or self._remembers)
            and self._most_at_once > 0
        )
        for module in (model, model.base_model):  # Qwen's vision models keep the last image's shift of positions.
            if getattr(module, "rope_deltas", None) is not None:
                module.rope_deltas = None
        kept, self.cached = None, 0
        try:
            if continues:
                state = self._read(tokens, listener)
            start = len(state.tokens) if state else 0
            self._claim(len(tokens), len(tokens) - start, listener)
            self.reading = Chunk(start, len(tokens), len(tokens))
            stream = _Stream(len(tokens), listener, lambda length: self._claim(length, 1, listener))
            output = self._generate(
                tokens,
                state,
                **to_model(prompt.media, model),
                **{"streamer": stream, "stopping_criteria": StoppingCriteriaList([stream.is_done])} if streams else {},
                **{**settings, "max_new_tokens": limit},
            )
            if not streams:
                listener.on_tokens(
                    output.sequences[0, 1 if model.config.is_encoder_decoder else len(tokens) :].tolist()
                )
            elif continues and self._remembers:
                kept = KeptCache.of(output)
        finally:
            self.reading = None
            self._memory.release(self, kept)

    def _read(self, tokens: list[int], listener: Listener) -> KeptCache | None:
        """Computes as much of a prompt as must come before its last pass."""
        memory, total = self._memory, len(tokens)
        state = _patiently(listener, lambda: memory.resume(self, self._costs.cache(total + AHEAD), tokens, KeptCache))
        done = len(state.tokens) if state else 0
        size = min(memory.chunk(total), self._most_at_once)
        # Where a state takes one token at a time, each costs a pass, and it may be quicker to start anew.
        if self._most_at_once == 1 and (total - done) * (32 if memory.streams else 2) > total:
            return None
        self.cached = done
        # A recurrent state cannot go back, so a copy is kept from where the next turn is sure to be the same.
        settled = total - UNSETTLED if self._remembers and not self._costs.has_only_attention and size > 1 else 0
        while True:
            if state and done == settled:
                memory.prefixes.keep(state.shortened(done, copy=True))
            end = min(done + size, settled if done < settled else total)
            if end == total:
                return state
            self._claim(total, end - done, listener)
            self.reading = Chunk(done, end, total)
            if (state := self._advance(tokens[:end], state)) is None:
                return None
            done = end

    def _claim(self, length: int, in_pass: int, listener: Listener) -> None:
        sizes = self._costs.cache(length + AHEAD), self._costs.activations(in_pass, length)
        _patiently(listener, lambda: self._memory.claim(self, *sizes))

    @cached_property
    def _most_at_once(self) -> int:
        """How many tokens may follow a cache in one pass. Some recurrent layers, such as Mamba's, start from zero
        when they get several. That shows when a state that is all NaN does not reach the logits.
        """
        if self._costs.has_only_attention:
            return sys.maxsize
        if (state := self._advance([0, 1], None)) is None:
            return 0
        poisoned = state.tensors("recurrent_states") or state.tensors("conv_states")
        if not poisoned:  # It is either kept in the model itself, or not recurrent.
            return 0 if getattr(self._model, "_is_stateful", False) else sys.maxsize
        for tensor in poisoned:
            tensor.fill_(torch.nan)
        output = self._generate([0, 1, 0, 1], state, **_ONE_PASS, output_logits=True)
        return sys.maxsize if output.logits[0].isnan().any() else 1

    def _advance(self, tokens: list[int], state: KeptCache | None) -> KeptCache | None:
        return KeptCache.of(self._generate(tokens, state, **_ONE_PASS))

    def _generate(self, tokens: list[int], state: KeptCache | None, **settings: Any) -> Any:
        input_ids = torch.tensor([tokens], device=self._model.device)
        # The default kind of cache is the one that can grow with a chat.
        defaults = {"max_length": None, "cache_implementation": None} | ({state.name: state.cache} if state else {})
        fixed = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), "num_return_sequences": 1}
        return generate(self._model, **defaults | settings | fixed, return_dict_in_generate=True)


def generate(model: Any, **arguments: Any) -> Any:
    try:
        return model.generate(**arguments)
    except ValueError as error:  # How it refuses a setting.
        if isinstance(error, HeadraceError):
            raise
        raise OptionError(str(error)) from error


def _patiently(listener: Listener, claim: Callable[[], Any]) -> Any:
    while True:
        try:
            return claim()
        except MemoryFullError:
            if not listener.wait_for_memory():
                raise


def to_model(inputs: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """A processor's output on the model's device, and in its dtype."""
    return dict(BatchFeature(dict(inputs)).to(model.dtype).to(model.device))


class _Stream:
    """The streamer and the stopping criterion of one call of `generate`."""

    def __init__(self, length: int, listener: Listener, claim: Callable[[int], None]) -> None:
        self._length, self._claimed, self._listener, self._claim = length, length + AHEAD, listener, claim
        self._has_prompt = self._is_done = False

    def put(self, value: torch.Tensor) -> None:
        if self._has_prompt and not self._is_done:
            self._length += value.numel()
            self._is_done = self._listener.on_tokens(value.flatten().tolist())
            if self._length > self._claimed and not self._is_done:
                self._claim(self._length)
                self._claimed = self._length + AHEAD
        self._has_prompt = True

    def end(self) -> None:
        pass

    def is_done(self, input_ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        return torch.tensor([self._is_done], device=input_ids.device)
