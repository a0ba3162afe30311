"""`draft="lookup"`: where the last tokens have occurred before, guesses that what followed them will follow again."""

import bisect
from itertools import count
from typing import Any

import numpy as np

from headrace.integrations.transformers.drafting.contexts import Context
from headrace.integrations.transformers.drafting.guessing import Guess, Pick
from headrace.integrations.transformers.drafting.speculation import Draft, Guesser, Guesses

_MATCHED = (2, 3, 4, 6, 12)
"""A guess's grade is how many of these lengths the match before it reaches."""
LONGEST_MATCH = 32


class Lookup(Draft, Guesser):
    def begin(self, model: Any) -> Guesser:
        return self

    def guesses(self, tokens: list[int], context: Context, pick: Pick) -> Guesses:
        start, matched = longest_match(tokens)
        for ahead in count() if matched else ():
            tokens.append(tokens[start + ahead])  # So that a short repetition goes on.
            yield Guess(tokens[-1], bisect.bisect(_MATCHED, matched + ahead))


def longest_match(tokens: list[int]) -> tuple[int, int]:
    """The position after the latest of the longest earlier runs that equal the end of `tokens`, and their length."""
    sequence, best = np.array(tokens), (0, 0)
    ends = np.arange(1, len(tokens))
    for length in range(1, min(LONGEST_MATCH + 1, len(tokens))):
        ends = ends[ends >= length]
        ends = ends[sequence[ends - length] == sequence[-length]]
        if not len(ends):
            break
        best = int(ends[-1]), length
    return best
