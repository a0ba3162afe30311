"""A cache of transformers, kept so that `generate` can go on from it."""

import copy as copying
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer


@dataclass(eq=False)
class KeptCache:
    name: str
    """Of the argument that takes it, which depends on the version of transformers."""
    cache: Any
    tokens: list[int]

    @classmethod
    def of(cls, output: Any) -> Self | None:
        """From what `generate` returned. None for a cache of the model's own kind, or one that has no length."""
        tokens = output.sequences[0, :-1].tolist()  # The last token was never fed back.
        for name, cache in output.items():
            with suppress(ValueError):
                if type(cache) is DynamicCache and cache.get_seq_length() == len(tokens):
                    return cls(name, cache, tokens)
        return None

    def tensors(self, *names: str) -> list[torch.Tensor]:
        found = [getattr(layer, name, None) for layer in self.cache.layers for name in names]
        flat = [value for group in found for value in (group.values() if isinstance(group, dict) else [group])]
        return [value for value in flat if isinstance(value, torch.Tensor)]

    @property
    def nbytes(self) -> int:
        held = self.tensors("keys", "values", "conv_states", "recurrent_states")
        return sum(tensor.untyped_storage().nbytes() for tensor in held)

    @property
    def rewinds(self) -> bool:
        return all(
            type(layer) is DynamicLayer
            or (type(layer) is DynamicSlidingWindowLayer and len(self.tokens) < layer.sliding_window)
            for layer in self.cache.layers
        )

    def shortened(self, length: int, copy: bool) -> Self:
        cache = copying.deepcopy(self.cache) if copy else self.cache
        if length < len(self.tokens):
            cache.crop(length - len(self.tokens))
        return type(self)(self.name, cache, self.tokens[:length])
