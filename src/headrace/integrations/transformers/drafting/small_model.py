"""A draft that is a smaller language model with the same vocabulary."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from headrace.integrations.transformers import dense_products
from headrace.integrations.transformers.caches import most_positions
from headrace.integrations.transformers.drafting.contexts import CacheContext, Context, new_cache
from headrace.integrations.transformers.drafting.guessing import Guess, Pick
from headrace.integrations.transformers.drafting.speculation import Draft, Guesser, Guesses, guess_with

CHUNK = 512
"""The most tokens of a prompt in one of its passes."""


def vocabulary_size(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)


class SmallModel(Draft):
    def begin(self, model: Any) -> Guesser:
        return _Guesser(self.weights, vocabulary_size(model))


class _Guesser(Guesser):
    """Its cache holds only tokens that the big model has chosen, so it never has to go back."""

    def __init__(self, small: Any, size: int) -> None:
        """`size` is that of the big model's vocabulary, which may have more or less padding at its end."""
        self._size, self._own_size = size, vocabulary_size(small)
        self._small, self._context = small, CacheContext(new_cache(small))
        self._uses_kernels = dense_products.are_slow(small)

    def guesses(self, tokens: list[int], context: Context, pick: Pick) -> Guesses:
        if len(tokens) + context.most_guesses > most_positions(self._small):
            return

        def pick_fitted(tokens: list[int], logits: Tensor) -> Guess:
            return pick(tokens, torch.nn.functional.pad(logits, (0, self._size - len(logits)), value=-torch.inf))

        with dense_products.ByKernels() if self._uses_kernels else nullcontext():
            for start in range(self._context.length, len(tokens), CHUNK):
                known = [min(token, self._own_size - 1) for token in tokens[start : start + CHUNK]]
                logits = self._context.run(self._small, known)
        yield (first := pick_fitted(tokens, logits[0]))
        yield from guess_with(self._small, [*tokens, first.token], self._context, pick_fitted)
