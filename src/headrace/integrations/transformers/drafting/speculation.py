"""One round of speculative decoding: guess some tokens, check them in one pass, and take back the wrong ones.

Every token is chosen from the model's own logits, once and in order. A guess only decides whether the logits for the
token after it are at hand already.
"""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from headrace.integrations.transformers import dense_products
from headrace.integrations.transformers.drafting.contexts import Context
from headrace.integrations.transformers.drafting.guessing import Choosing, Guess, Pick
from headrace.integrations.transformers.drafting.pacing import USUAL_CHANCES, Pace, Round

ATTRIBUTE = "_headrace_draft"
COMPONENT = "draft"
"""The name of a draft's weights in a plan."""

Guesses = Generator[Guess, None, None]


class Guesser:
    """A draft at work on one sequence."""

    def guesses(self, tokens: list[int], context: Context, pick: Pick) -> Guesses:
        """One after the other, for as long as they are asked for. `context` has all but the last of `tokens`."""
        raise NotImplementedError

    def watching(self, start: int) -> AbstractContextManager[None]:
        """Around a pass of the model that begins at this position."""
        return nullcontext()


class Draft:
    """What stays with the model from call to call."""

    first_chances: Sequence[float] = USUAL_CHANCES

    def __init__(self, weights: nn.Module | None = None) -> None:
        self.weights = weights
        """They stay on the device, inside the model's budget."""
        self.pace = Pace(self.first_chances)

    def begin(self, model: Any) -> Guesser:
        raise NotImplementedError

    def __reduce__(self) -> Any:
        return type(None), ()  # A copy of the model has a budget of its own, and no draft in it.


def draft_of(model: Any) -> Draft | None:
    return vars(model).get(ATTRIBUTE)


class Speculation:
    """For one sequence. `length` fixes the number of guesses in a round. With `repeatable`, that depends only on what
    this sequence has accepted, and not on the clock.
    """

    def __init__(
        self, model: Any, draft: Draft, choosing: Choosing, length: int | None = None, repeatable: bool = False
    ) -> None:
        self._model, self._guesser, self._choosing = model, draft.begin(model), choosing
        self._length, self._repeatable = length, repeatable
        self._pace = Pace(draft.first_chances) if repeatable else draft.pace
        self._uses_kernels = dense_products.are_slow(model)
        self._has_guessed = False

    @torch.no_grad()
    def advance(self, tokens: list[int], context: Context, room: int, choose: Callable[[Tensor], bool]) -> bool:
        """One pass, with up to `room` guesses. `choose` appends a token to `tokens`, given its logits, and returns
        whether that ends the sequence, as this does. Afterwards `context` has all the tokens but the last.
        """
        unread, began = tokens[context.length :], time.perf_counter()
        is_decoding = len(unread) == 1 and context.length > 0
        guesses, made = self._guess(tokens, context, min(room, context.most_guesses) if is_decoding else 0)
        guessed, accepted, is_done = time.perf_counter(), 0, False
        with self._checking(context.length, len(unread) + len(guesses)):
            logits = context.run(self._model, unread + [guess.token for guess in guesses], len(guesses))
        logits[-1, -1].item()  # A GPU's pass is over only when its result is here.
        checked = time.perf_counter()
        try:
            while not (is_done := choose(logits[accepted])):
                if accepted == len(guesses) or tokens[-1] != guesses[accepted].token:
                    break
                accepted += 1
        finally:
            if guesses:
                context.take_back(len(guesses) - accepted)
        if is_decoding and not is_done and self._length is None:
            # A draft's first guess also has to read the prompt.
            is_timed = not self._repeatable and (self._has_guessed or not made)
            seconds = ((guessed - began) / made if made else 0.0, checked - guessed) if is_timed else (0.0, None)
            self._pace.record(Round([guess.grade for guess in guesses], accepted, *seconds))
        self._has_guessed |= made > 0
        return is_done

    def _guess(self, tokens: list[int], context: Context, room: int) -> tuple[list[Guess], int]:
        """The guesses to check, and how many were made."""
        pace, is_paced, chance = self._pace, self._length is None, 1.0
        room = min(room, self._length) if self._length is not None else 0 if pace.needs_plain_pass else room
        guesses: list[Guess] = []
        with closing(self._guesser.guesses(list(tokens), context, self._choosing.foresee())) as source:
            while len(guesses) < room and (not is_paced or pace.worth_guessing(chance)):
                if (guess := next(source, None)) is None:
                    break
                chance *= pace.chance(guess.grade)
                if is_paced and not pace.worth_checking(chance):
                    return guesses, len(guesses) + 1
                guesses.append(guess)
        return guesses, len(guesses)

    @contextmanager
    def _checking(self, start: int, count: int) -> Iterator[None]:
        kernels = dense_products.ByKernels() if self._uses_kernels and count > 1 else nullcontext()
        with self._guesser.watching(start), kernels:
            yield


def guess_with(model: Any, tokens: list[int], context: Context, pick: Pick) -> Guesses:
    """The guesses of a language model, which leave its context as it was."""
    with context.scratch() as scratch:
        while True:
            yield (guess := pick(tokens, scratch.run(model, tokens[-1:])[0]))
            tokens.append(guess.token)
