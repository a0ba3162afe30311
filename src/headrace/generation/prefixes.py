"""The caches of earlier answers, from which a prompt that starts in the same way goes on."""

from collections.abc import Iterable, Sequence
from typing import Protocol, Self

MOST_KEPT = 64
"""Each prompt is compared with them all."""


class State(Protocol):
    """What a model has computed for some tokens."""

    tokens: list[int]

    @property
    def nbytes(self) -> int: ...

    @property
    def rewinds(self) -> bool:
        """Whether it can go back to any of its tokens. A recurrent state cannot."""

    def shortened(self, length: int, copy: bool) -> Self:
        """The state after that many tokens. Without `copy`, this one is used up."""


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (at for at, (ours, theirs) in enumerate(zip(first, second, strict=False)) if ours != theirs)
    return next(differences, min(len(first), len(second)))


class Prefixes:
    def __init__(self) -> None:
        self._kept: dict[State, int] = {}
        """With their sizes, from the least recently used."""

    @property
    def nbytes(self) -> int:
        return sum(self._kept.values())

    def __contains__(self, state: State) -> bool:
        return state in self._kept

    def keep(self, state: State) -> None:
        self.discard(state)
        self._kept[state] = state.nbytes
        if len(self._kept) > MOST_KEPT:  # A run of small requests should not push out a long prompt.
            self.discard(min(list(self._kept)[: MOST_KEPT // 2], key=self._kept.__getitem__))

    def discard(self, state: State) -> None:
        self._kept.pop(state, None)

    def trim(self, nbytes: int) -> None:
        while self._kept and self.nbytes > nbytes:
            self.discard(next(iter(self._kept)))

    def longest(self, tokens: list[int], kind: type, others: Iterable[State] = ()) -> tuple[State | None, int]:
        """The state that spares the most of `tokens`, and how many. The last is left, as its logits are needed."""
        best, most, wanted = None, 0, tokens[:-1]
        for state in (*reversed(self._kept), *others):
            length = common_length(state.tokens, wanted) if isinstance(state, kind) else 0
            if length > most and (length == len(state.tokens) or state.rewinds):
                best, most = state, length
        return best, most
