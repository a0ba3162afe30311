"""A fixed buffer that hands out spans in turn. The same ring serves every hop."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from headrace.backends import Event
from headrace.tensors.layout import whole_pages, window
from headrace.torch_private import StorageWeakRef


@dataclass(eq=False)
class Span:
    start: int
    end: int
    storage: StorageWeakRef
    after: list[Event]
    """The span may be written once these have passed."""
    fence: Event | None = None
    """The end of the device's last use of the span."""


class Ring:
    """A span is never given back: it is free when no tensor points into it. So a view that escapes stays right."""

    def __init__(self, buffer: torch.Tensor, mark: Callable[[], Event | None] = lambda: None) -> None:
        self._buffer, self._mark = buffer, mark
        self.nbytes = buffer.numel()
        self._live: list[Span] = []
        self._next = self._used = 0
        self._fences: list[tuple[int, int, Event]] = []
        self._set_fence(0, self.nbytes, mark())

    def take(self, nbytes: int) -> tuple[torch.Tensor, Span] | None:
        """A span, or None if there is no room now."""
        self._sweep()
        if nbytes > self.nbytes - self._used or (start := self._find(nbytes)) is None:
            return None
        end = start + nbytes
        data = window(self._buffer, start, nbytes)
        after = [event for low, high, event in self._fences if low < end and start < high]
        span = Span(start, end, StorageWeakRef(data.untyped_storage()), after)
        self._live.append(span)
        self._next, self._used = whole_pages(end), self._used + nbytes
        return data, span

    def _sweep(self) -> None:
        if free := [span for span in self._live if span.storage.expired()]:
            now = self._mark()
            for span in free:
                self._set_fence(span.start, span.end, span.fence or now)
            self._live = [span for span in self._live if span not in free]
            self._used = sum(span.end - span.start for span in self._live)

    def _set_fence(self, start: int, end: int, event: Event | None) -> None:
        if event is not None:
            left = [(low, min(high, start), old) for low, high, old in self._fences if low < start]
            right = [(max(low, end), high, old) for low, high, old in self._fences if high > end]
            self._fences = [*left, (start, end, event), *right]

    def _find(self, nbytes: int) -> int | None:
        """The first gap that is big enough, looking on from the last span taken, so the oldest bytes are reused."""
        taken = sorted((span.start, whole_pages(span.end)) for span in self._live)
        starts, ends = [0, *(end for _, end in taken)], [*(start for start, _ in taken), self.nbytes]
        for origin in (self._next if taken else 0, 0):
            for start, end in zip(starts, ends, strict=True):
                if max(start, origin) + nbytes <= end:
                    return max(start, origin)
        return None
