"""Measures how much device memory a component's passes need besides weights, for each size of input."""

import math
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator

import torch

from headrace.backends import Backend, host
from headrace.transfer.ledger import Gauge

STEP = 1.125
"""Inputs within this factor count as one size."""
MOST_SCALED = 4
"""Part of a peak does not grow with the inputs, so a peak is scaled up only so far."""
WORTH_TRIMMING = 32 << 20


class Activations:
    """Only a pass with a new size of input is measured, since measuring resets torch's peak statistics.

    The CPU keeps no such peak. There the lookout samples the kernel's count before blocks, and adds their estimates.
    """

    def __init__(self, backend: Backend, gauge: Gauge) -> None:
        self._backend, self._gauge = backend, gauge
        self._is_sampled = not backend.has_vram
        self.measurable = self._is_sampled or backend.allocated() is not None
        self._sampled = 0
        self._peaks: defaultdict[tuple[str, bool], dict[int, int]] = defaultdict(dict)
        self._recent: deque[tuple[str, int]] = deque(maxlen=8)
        self._key, self._size = ("", False), 0
        self._others: int | None = None
        """What tensors besides weights took when the last measured pass began."""
        self._ran_out = False
        self.is_new = True
        """Whether the pass under way is to be measured."""

    def begin_pass(self, component: str, arguments: Iterable[object]) -> None:
        self._key = component, torch.is_grad_enabled()
        self._size = math.ceil(math.log(max(sum(tensor.numel() for tensor in tensors_in(arguments)), 1), STEP))
        self.is_new = self._ran_out or self._size not in self._peaks[self._key]

    def expected(self, running: Container[str]) -> tuple[int, bool]:
        """For the pass under way and those that it alternates with; and whether that may be too little."""
        peaks = self._peaks[self._key]
        recent = max((peak for name, peak in self._recent if name in running or name == self._key[0]), default=0)
        if not peaks:
            return recent, True
        nearest = min((size for size in peaks if size >= self._size), default=max(peaks))
        growth = 1 if self._is_sampled else max(STEP ** (self._size - nearest), 1)
        return max(recent, int(peaks[nearest] * min(growth, MOST_SCALED))), growth > MOST_SCALED

    def start(self) -> None:
        if self._is_sampled:
            self._others, self._sampled = None, 0
        elif self.is_new and (allocated := self._backend.allocated(restart=True)):
            self._others = allocated[0] - self._gauge.held

    def sample(self, upcoming: int) -> None:
        """`upcoming` bytes are about to be allocated. The first sample of a pass is what the rest are compared with."""
        if self._is_sampled:
            besides_weights = host.resident() - self._gauge.held
            self._others = besides_weights if self._others is None else self._others
            self._sampled = max(self._sampled, besides_weights - self._others + upcoming)

    def ran_out(self) -> None:
        self._ran_out = self.is_new = True

    def end_pass(self) -> bool:
        """True if something was learned."""
        peaks = self._peaks[self._key]
        slack = STEP * (2 if self._key[1] else 1)  # Backward needs as much again.
        if self._sampled >= WORTH_TRIMMING:  # Or the heap's spare memory would count twice: as taken, and as needed.
            self._backend.empty_cache()
        if self._sampled and not self._ran_out:
            peaks[self._size] = int(self._sampled * slack)
        elif self.is_new:
            peak = self._sampled
            if self._others is not None and (allocated := self._backend.allocated()):
                peak = max(allocated[1] - self._others - self._gauge.held, 0)
            peak = int(peak * slack)
            # If a size that was measured ran out all the same, the allocator needs more slack than it had.
            peaks[self._size], self._ran_out = max(peak, peaks.get(self._size, 0) * 5 // 4), False
        self._recent.append((self._key[0], peaks.get(self._size, 0)))
        return self.is_new


def tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
