"""Times each block: its reads, its copies, the waits for them, and its computation.

The host's clock is nearly free, so it times everything. A GPU needs events, which are not: there a sample of each
block's calls stands for the rest, unless a trace is open. Events are read once they have passed, never waited for.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from threading import get_ident
from time import perf_counter
from typing import Any, NamedTuple

from torch.profiler import record_function

from headrace.backends import Backend, Stamp
from headrace.torch_private import never_compiled, profiler_is_on

UNNAMED = "(loading)"
"""Stands for the block of bytes that are read to stay."""
ALWAYS_TIMED = 4
ONE_IN = 17
"""A prime, so that a block that runs twice or four times in a step is sampled in each of its roles."""
MOST_PENDING = 4096


class Span(NamedTuple):
    lane: str
    """One of "pass", "disk", "bus", "wait" and "compute"."""
    name: str
    start: float
    end: float
    nbytes: int = 0


@dataclass(slots=True)
class Sampled:
    """Seconds, from some of the occasions."""

    count: int = 0
    due: int = 0
    """The count at the last sample."""
    covered: int = 0
    seconds: float = 0.0
    waited: float = 0.0

    def take(self, always: bool) -> int:
        """How many occasions a sample of this one stands for, or 0 if none is to be taken."""
        self.count += 1
        if always or self.count <= ALWAYS_TIMED or self.count - self.due >= ONE_IN:
            since, self.due = self.count - self.due, self.count
            return since
        return 0

    @property
    def scale(self) -> float:
        return self.count / self.covered if self.covered else 0.0


@dataclass(slots=True)
class Tally:
    calls: Sampled = field(default_factory=Sampled)
    copies: Sampled = field(default_factory=Sampled)
    read_seconds: float = 0.0
    bytes_read: int = 0
    waited: float = 0.0
    """Outside any call of a block, as in a backward pass."""


class Timing:
    """One call or copy. Its moments are all the host's seconds, or all the device's events."""

    __slots__ = ("end", "label", "lane", "name", "nbytes", "stands_for", "start", "total", "waits")

    def __init__(self, lane: str, name: str, total: Sampled, stands_for: int, start: Any, nbytes: int = 0) -> None:
        self.lane, self.name, self.total, self.stands_for, self.nbytes = lane, name, total, stands_for, nbytes
        self.start = self.end = start
        self.waits: list[tuple[Any, Any]] = []
        self.label: Any = None


class Journal:
    """It holds only names and numbers. An interruption at any point loses at most one timing."""

    def __init__(self) -> None:
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.passes = 0
        self.listeners: tuple[Callable[[Span], None], ...] = ()
        self.readers: dict[int, float] = {}
        """When each thread that is reading began."""
        self.disk_seconds = 0.0
        """For how long some read has been under way."""
        self._disk_counted = 0.0
        self._calls: dict[int, Timing] = {}
        self._pending: deque[Timing] = deque(maxlen=MOST_PENDING)
        self._origin: tuple[Stamp, float] | None = None

    def tell(self, lane: str, name: str, start: float, end: float, nbytes: int = 0) -> None:
        for listener in self.listeners:
            listener(Span(lane, name, start, end, nbytes))

    @never_compiled
    def enter(self, name: str, backend: Backend) -> Timing:
        total, by_events = self.tallies[name].calls, backend.has_stamps
        stands_for = total.take(not by_events or bool(self.listeners))
        start = (backend.stamp() if by_events else perf_counter()) if stands_for else None
        call = self._calls[get_ident()] = Timing("compute", name, total, stands_for, start)
        if profiler_is_on():
            call.label = record_function(name or "model").__enter__()
        return call

    @never_compiled
    def leave(self, call: Timing, backend: Backend) -> None:
        self._calls.pop(get_ident(), None)
        if call.label is not None:
            call.label.__exit__(None, None, None)
        if type(call.start) is float:
            call.end = perf_counter()
            self._count(call)
        elif call.start is not None and (end := backend.stamp()):
            call.end = end
            self._pending.append(call)

    def begin_wait(self, backend: Backend) -> Any:
        call = self._calls.get(get_ident())
        if call is None or type(call.start) is float:
            return perf_counter()
        return call.start and backend.stamp()

    def end_wait(self, name: str, start: Any, backend: Backend) -> None:
        """The wait counts for the block that is being called, or else for the one that was waited for."""
        if (call := self._calls.get(get_ident())) is None:
            self.tallies[name or UNNAMED].waited += (end := perf_counter()) - start
            self.tell("wait", name or UNNAMED, start, end)
        elif start and len(call.waits) < MOST_PENDING:
            call.waits.append((start, perf_counter() if type(start) is float else backend.stamp()))

    @contextmanager
    def reading(self, name: str, nbytes: int) -> Iterator[None]:
        """A moment in which several threads read counts once, so that the seconds add up to the disk's busy time."""
        self.readers[get_ident()] = began = perf_counter()
        try:
            yield
        finally:
            start = max(min(self.readers.copy().values(), default=began), self._disk_counted)
            self._disk_counted = end = perf_counter()
            self.readers.pop(get_ident(), None)
        tally = self.tallies[name or UNNAMED]
        tally.read_seconds += end - start
        self.disk_seconds += end - start
        tally.bytes_read += nbytes
        self.tell("disk", name or UNNAMED, start, end, nbytes)

    @contextmanager
    def copying(self, name: str, nbytes: int, backend: Backend, get_ready: Callable[[], object]) -> Iterator[None]:
        """`get_ready` queues what the copy must wait for, which is not the bus's time."""
        total, start = self.tallies[name or UNNAMED].copies, None
        if stands_for := backend.has_stamps and total.take(bool(self.listeners)):
            get_ready()
            start = backend.stamp(copying=True)
        yield
        if start:
            copy = Timing("bus", name or UNNAMED, total, stands_for, start, nbytes)
            copy.end = backend.stamp(copying=True)
            self._pending.append(copy)

    def end_pass(self, component: str, start: float, backend: Backend) -> None:
        self._calls.pop(get_ident(), None)
        self.passes += 1
        self.tell("pass", component, start, perf_counter())
        if self._pending and backend.stamp():  # Events may not be looked at while a graph is being captured.
            self.settle()

    def settle(self, wait: bool = False) -> None:
        """Count the timings whose events have passed, or with `wait` all of them."""
        while True:
            try:
                timing = self._pending.popleft()
            except IndexError:
                return
            if wait:
                timing.end.synchronize()
            elif not timing.end.query():
                return self._pending.appendleft(timing)
            self._count(timing)

    def set_clocks(self, backend: Backend) -> None:
        """Wait for the device once, to learn where its events lie on the host's clock."""
        self.settle(wait=True)
        if backend.has_stamps and (stamp := backend.stamp()):
            stamp.synchronize()
            self._origin = stamp, perf_counter()

    def _count(self, timing: Timing) -> None:
        total, waited = timing.total, 0.0
        for start, end in timing.waits:
            waited += _between(start, end)
        total.seconds += (_between(timing.start, timing.end) - waited) * timing.stands_for
        total.waited += waited * timing.stands_for
        total.covered += timing.stands_for
        if self.listeners:
            moments = [timing.start, *(moment for wait in timing.waits for moment in wait), timing.end]
            if type(timing.start) is not float and self._origin:
                moments = [self._origin[1] + _between(self._origin[0], moment) for moment in moments]
            for at in range(len(moments) - 1):
                self.tell("wait" if at % 2 else timing.lane, timing.name, moments[at], moments[at + 1], timing.nbytes)


def _between(start: Any, end: Any) -> float:
    return end - start if type(start) is float else start.elapsed_time(end) / 1000
