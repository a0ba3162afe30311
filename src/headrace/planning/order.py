"""Forecasts the next blocks from the ones used so far.

The forecast is what followed the last time that the recent past looked like this. That one rule covers passes that
repeat, skipped and repeated blocks, backward passes, and components that take turns.

A step cache decides from the data whether a pass goes on, which no history tells. The block after which that happens
is a fork: the forecast stops there until the next block is known.
"""

from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

CONTEXT = 16
"""How far back two moments are compared."""
CANDIDATES = 16
"""How many earlier uses of a block are compared."""
FORK_WINDOW = 32
"""A block is a fork while passes have turned off after it twice within this many of its uses."""


class Order(Generic[Item]):
    def __init__(self, guess: Sequence[Item]) -> None:
        """`guess` is the likely order. Its reverse is remembered too, as the likely order of a backward pass."""
        self._longest = min(max(4096, 128 * len(guess)), 1 << 18)
        self._remember([*reversed(guess), *guess], len(guess))
        self._pass, self._pass_at = 0, [0] * len(self._history)  # The guess is of no pass.
        self._uses: Counter[Item] = Counter()
        self._turned_off: defaultdict[Item, deque[int]] = defaultdict(lambda: deque(maxlen=2))
        self._wrong_in_a_row = 0
        self._guessed = 2 * len(guess)

    @property
    def seen(self) -> Sequence[Item]:
        """The latest uses, in order."""
        return self._history[self._guessed :]

    def _remember(self, history: list[Item], at: int) -> None:
        seen: defaultdict[Item, deque[int]] = defaultdict(lambda: deque(maxlen=CANDIDATES))
        for position, item in enumerate(history):
            seen[item].append(position)
        self._history, self._seen, self._at = history, seen, at

    def begin_pass(self) -> None:
        self._pass += 1

    def see(self, item: Item) -> bool:
        """Record a use. False means that earlier forecasts no longer hold."""
        history, now = self._history, len(self._history)
        right = self._at < now and history[self._at] == item
        if not right and self._has_skipped_to(item):
            self._turned_off[history[-1]].append(self._uses[history[-1]])
        history.append(item)
        self._pass_at.append(self._pass)
        self._uses[item] += 1
        self._at = self._at + 1 if right else max(self._seen[item], key=self._likeness, default=now) + 1
        self._seen[item].append(now)
        self._wrong_in_a_row = 0 if right else self._wrong_in_a_row + 1
        if now > 2 * self._longest:
            self._remember(history[self._longest :], max(self._at - self._longest, 0))
            del self._pass_at[: self._longest]
            return False
        return right

    def _likeness(self, position: int) -> tuple[int, int]:
        history, length = self._history, 0
        while length < min(CONTEXT, position) and history[position - 1 - length] == history[-2 - length]:
            length += 1
        return length, position

    def _has_skipped_to(self, item: Item) -> bool:
        """Whether the pass was to go on, and has ended instead, or jumped ahead to what was to be its second half.

        Other surprises, such as a new order or another component's turn, are learned without waiting.
        """
        at, passes = self._at, self._pass_at
        if not (at < len(passes) and passes[at] == passes[at - 1] != 0):
            return False
        rest = self._history[at : bisect_right(passes, passes[at])]
        return passes[-1] != self._pass or (item in rest and rest.index(item) > len(rest) // 2)

    def _is_fork(self, item: Item) -> bool:
        latest: Sequence[int] = self._turned_off.get(item, ())
        return len(latest) == 2 and self._uses[item] - latest[0] < FORK_WINDOW

    def upcoming(self) -> Iterator[Item | None]:
        """The forecast, which goes on as more is seen. It gives None while it has nothing more to tell."""
        position = self._at
        while True:
            position = max(position, self._at)
            is_lost = self._wrong_in_a_row >= 4  # Prefetching blindly only wastes the link.
            if position < len(self._history) and not is_lost and not self._is_fork(self._history[position - 1]):
                yield self._history[position]
                position += 1
            else:
                yield None
