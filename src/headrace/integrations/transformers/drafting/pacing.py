"""How far a draft should run ahead, from what its last rounds cost and gained.

A round is some guessed tokens, perhaps none, and the one pass of the model that checks them. One more guess is worth
making while its chance of being accepted beats what its time would yield at the present rate of tokens a second. So a
draft that does not pay stops. Its rounds are then forgotten one by one, after which it gets another try.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from statistics import median
from typing import NamedTuple

GRADES = 6
"""A draft says how sure it is of a guess with a grade below this. Acceptance is counted for each grade."""
REMEMBERED = 64
FEWEST_TIMED = 3
"""With fewer timed guesses, one pause would mislead, and the costs below are assumed."""
FIRST_DRAFT_COST, FIRST_CHECK_COST = 0.2, 0.1
USUAL_CHANCES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.95)


class Round(NamedTuple):
    grades: Sequence[int]
    accepted: int
    guess_seconds: float = 0.0
    """For each guess."""
    check_seconds: float | None = None
    """None if the round's times do not count."""


class Pace:
    """Costs are in tokens: those that the same time yields at the present rate."""

    def __init__(self, first_chances: Sequence[float] = USUAL_CHANCES) -> None:
        """`first_chances` are those of each grade, until guesses have shown otherwise."""
        self._first_chances, self._rounds = first_chances, list[Round]()
        self._count_acceptance()
        self._measure_costs()

    def record(self, latest: Round) -> None:
        self._rounds = [*self._rounds, latest][-REMEMBERED:]  # A new list, as other threads may be reading.
        self._count_acceptance()
        self._measure_costs()

    def chance(self, grade: int) -> float:
        return self._chances[grade]

    def worth_guessing(self, chance: float) -> bool:
        """Whether to make another guess, after some that are all accepted with this chance."""
        gains = (max(chance * own - self._check_cost, 0) for own in self._chances)
        return sum(share * gain for share, gain in zip(self._shares, gains, strict=True)) > self._draft_cost

    def worth_checking(self, chance: float) -> bool:
        return chance > self._check_cost

    @property
    def needs_plain_pass(self) -> bool:
        """Only a pass without guesses shows what checking them costs."""
        lengths = [len(past.grades) for past in self._rounds if past.check_seconds is not None]
        return len(lengths) >= REMEMBERED // 4 and all(lengths)

    def _count_acceptance(self) -> None:
        accepted, judged = [3 * chance for chance in self._first_chances], [3] * GRADES
        for past in self._rounds:
            for at, grade in enumerate(past.grades[: past.accepted + 1]):
                accepted[grade] += at < past.accepted
                judged[grade] += 1
        self._chances = [hits / count for hits, count in zip(accepted, judged, strict=True)]
        self._shares = [count / sum(judged) for count in judged]

    def _measure_costs(self) -> None:
        """By medians, since a new plan or a busy machine makes some rounds many times slower."""
        self._draft_cost, self._check_cost = FIRST_DRAFT_COST, FIRST_CHECK_COST
        by_length, guesses, tokens = defaultdict[int, list[float]](list), [], 0
        for past in self._rounds:
            if past.check_seconds is not None:
                by_length[len(past.grades)].append(past.check_seconds)
                guesses += [past.guess_seconds] if past.guess_seconds else []
                tokens += past.accepted + 1
        if len(guesses) < FEWEST_TIMED:
            return
        guess, checks = median(guesses), {length: median(times) for length, times in by_length.items()}
        seconds = sum(len(by_length[length]) * (check + length * guess) for length, check in checks.items())
        self._draft_cost = guess * tokens / seconds
        # Checking one more token is free while the disk sets the pace, but not when it calls for more experts.
        if slopes := [(checks[a] - checks[b]) / (a - b) for a, b in combinations(checks, 2)]:
            self._check_cost = max(median(slopes) * tokens / seconds, FIRST_CHECK_COST / 4)
