"""What a model has computed of one sequence, with a way back from guesses that it rejects."""

import copy
import functools
import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

MOST_GUESSES = 31
MOST_RECURRENT_GUESSES = 11
"""A recurrent state goes back by keeping a copy of itself for each guess."""


class Context(Protocol):
    most_guesses: int

    @property
    def length(self) -> int: ...

    def run(self, model: Any, tokens: list[int], guesses: int = 0) -> Tensor:
        """Adds tokens, of which so many at the end are guesses. Gives the logits before each guess, and at the end."""

    def take_back(self, count: int) -> None:
        """Drops some of the guesses, or none. It follows every `run` that had any."""

    def scratch(self) -> AbstractContextManager["Context"]:
        """The same context, for tokens that are forgotten on leaving."""


class CacheContext:
    """In a cache of transformers."""

    def __init__(self, cache: Any, length: int = 0) -> None:
        self.cache, self.length = cache, length
        self._is_recurrent = _has_recurrent_layers(cache)
        self.most_guesses = MOST_RECURRENT_GUESSES if self._is_recurrent else MOST_GUESSES

    def run(self, model: Any, tokens: list[int], guesses: int = 0) -> Tensor:
        if guesses:  # A state for every token, since Mamba-1 would scan the others from a state of zeros.
            states = {"recurrent_states_to_keep": len(tokens)} if self._is_recurrent else {}
            self.cache.activate_past_recording(**states)
        device, end, accepted = model.device, self.length + len(tokens), _arguments_of(type(model).forward)
        optional = {"position_ids": torch.arange(self.length, end, device=device)[None], "logits_to_keep": guesses + 1}
        inputs = {name: value for name, value in optional.items() if name in accepted}
        inputs[cache_argument(model) or ""] = self.cache
        output = model(input_ids=torch.tensor([tokens], device=device), use_cache=True, return_dict=True, **inputs)
        self.length = end
        return output.logits[0, -guesses - 1 :]  # type: ignore[no-any-return]

    def take_back(self, count: int) -> None:
        self.cache.crop(-count)
        self.length -= count
        for layer in self.cache.layers:
            if hasattr(layer, "record_past"):
                layer.record_past = False  # Or a sliding window would keep all of the next prompt.

    @contextmanager
    def scratch(self) -> Iterator["CacheContext"]:
        with forked(self.cache) as cache:
            yield CacheContext(cache, self.length)


@contextmanager
def forked(cache: Any) -> Iterator[Any]:
    """Layers of a fixed size are copied. Those that grow with the sequence are shared, and cropped afterwards."""
    fork = copy.copy(cache)
    fork.layers = [layer if type(layer) is DynamicLayer else copy.deepcopy(layer) for layer in cache.layers]
    lengths = [(layer, layer.get_seq_length()) for layer in cache.layers if type(layer) is DynamicLayer]
    try:
        yield fork
    finally:
        for layer, length in lengths:
            if extra := layer.get_seq_length() - length:
                layer.crop(-extra)


def new_cache(model: Any) -> Any:
    return DynamicCache(config=model.config.get_text_config(decoder=True))


def cache_argument(model: Any) -> str | None:
    """Its name depends on the version of transformers."""
    return next((name for name in ("cache", "past_key_values") if name in _arguments_of(type(model).forward)), None)


def has_ordinary_cache(model: Any) -> bool:
    """Whether all that the model remembers of a sequence is in a `DynamicCache`."""
    if not (model._supports_default_dynamic_cache() and cache_argument(model)):
        return False
    return not getattr(model, "_is_stateful", False) or _has_recurrent_layers(new_cache(model))


def can_take_back(model: Any) -> bool:
    """A recurrent layer must save its state after each guess. Only its code tells whether it does."""
    if not has_ordinary_cache(model):
        return False
    if not _has_recurrent_layers(cache := new_cache(model)):
        return True
    code = inspect.getsource(inspect.getmodule(type(model.get_decoder())) or type(model))
    saves = "get_recurrent_states_to_keep" in code or "recurrent_state" not in code
    return saves and hasattr(cache, "get_recurrent_states_to_keep")


def _has_recurrent_layers(cache: Any) -> bool:
    return any(hasattr(layer, "recurrent_states") for layer in cache.layers)


@functools.cache
def _arguments_of(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
