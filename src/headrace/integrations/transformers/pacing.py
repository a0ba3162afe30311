"""How far a draft should run ahead, from what its last rounds cost and gained.

A round is some drafted tokens and the one pass of the big model that checks them. One more token is worth drafting
while its chance of being accepted beats what the time for it would yield at the present rate of tokens a second.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import linear_regression

BINS = 5
"""Acceptance is counted apart for this many ranges of the draft's confidence in a token."""
FEWEST_FOR_A_SLOPE = 8
FIRST_BAR = 0.2


@dataclass(frozen=True)
class Round:
    confidences: Sequence[float]
    accepted: int
    draft_seconds: float
    check_seconds: float


class Pace:
    def __init__(self) -> None:
        self._rounds: deque[Round] = deque(maxlen=64)
        self._learn([])

    def record(self, latest: Round) -> None:
        self._rounds.append(latest)
        self._learn(list(self._rounds))

    def worth_another(self, confidences: Sequence[float]) -> bool:
        """Whether to go on, after drafting tokens with these probabilities."""
        return math.prod(self._chances[_bin(confidence)] for confidence in confidences) * self._acceptance > self._bar

    def _learn(self, rounds: list[Round]) -> None:
        # Each range starts as if two tokens had shown the draft's confidence to be right.
        accepted, judged = [2 * (at + 0.5) / BINS for at in range(BINS)], [2] * BINS
        for past in rounds:
            for at, confidence in enumerate(past.confidences[: past.accepted + 1]):
                accepted[_bin(confidence)] += at < past.accepted
                judged[_bin(confidence)] += 1
        self._chances = [hits / count for hits, count in zip(accepted, judged, strict=True)]
        self._acceptance = sum(accepted) / sum(judged)
        self._bar = _token_seconds(rounds) * _tokens_a_second(rounds) if rounds else FIRST_BAR


def _bin(confidence: float) -> int:
    return int(confidence * BINS) if confidence < 1 else BINS - 1


def _tokens_a_second(rounds: list[Round]) -> float:
    return sum(past.accepted + 1 for past in rounds) / sum(past.draft_seconds + past.check_seconds for past in rounds)


def _token_seconds(rounds: list[Round]) -> float:
    """Drafting one more token, and checking it: that is free while the disk sets the pace, but not with experts."""
    lengths = [len(past.confidences) for past in rounds]
    seconds = sum(past.draft_seconds for past in rounds) / sum(lengths)
    if len(rounds) >= FEWEST_FOR_A_SLOPE and len(set(lengths)) > 1:
        seconds += max(linear_regression(lengths, [past.check_seconds for past in rounds]).slope, 0)
    return seconds
