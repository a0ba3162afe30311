"""A draft that is a smaller language model with the same vocabulary."""

from contextlib import nullcontext
from typing import Any

from headrace.integrations.transformers import dense_products
from headrace.integrations.transformers.caches import most_positions
from headrace.integrations.transformers.drafting.contexts import CacheContext, Context, new_cache
from headrace.integrations.transformers.drafting.guessing import Pick
from headrace.integrations.transformers.drafting.speculation import Draft, Guesser, Guesses, guess_with

CHUNK = 512
"""The most tokens of a prompt in one of its passes."""


class SmallModel(Draft):
    def begin(self, model: Any) -> Guesser:
        return _Guesser(self.weights)


class _Guesser(Guesser):
    """Its cache holds only tokens that the big model has chosen, so it never has to go back."""

    def __init__(self, small: Any) -> None:
        self._small, self._context = small, CacheContext(new_cache(small))
        self._uses_kernels = dense_products.are_slow(small)

    def guesses(self, tokens: list[int], context: Context, pick: Pick) -> Guesses:
        if len(tokens) + context.most_guesses > most_positions(self._small):
            return
        with dense_products.ByKernels() if self._uses_kernels else nullcontext():
            for start in range(self._context.length, len(tokens), CHUNK):
                logits = self._context.run(self._small, tokens[start : start + CHUNK])
        yield (first := pick(tokens, logits[0]))
        yield from guess_with(self._small, [*tokens, first.token], self._context, pick)
