"""Streams and events as vector clocks.

Each piece of work is one tick of its stream. A clock holds, for each stream, the last tick known to come first.

The simulator cannot see threads signal each other. If one thread's wait for an event ordered the work of all threads,
a reader that happens to be early would hide a missing wait in the computation. So `Event.synchronize` orders only
the later work of the thread that calls it, while waiting for a stream or the device orders that of every thread.
"""

import itertools
import threading
from collections import Counter

import torch

from simgpu import pinned
from simgpu.ledger import ledger

Clock = Counter[int]

issued: Clock = Counter()
"""All work queued so far."""
finished: Clock = Counter()
"""Work that some thread has waited for."""
_published: Clock = Counter()
"""Work that comes before whatever any thread queues next."""
_ids = itertools.count()


def _merge(clock: Clock, other: Clock) -> None:
    for stream, tick in list(other.items()):
        if tick > clock[stream]:
            clock[stream] = tick


def index_of(device: object) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return local.index if index is None else index


class Stream:
    def __init__(self, device: object = None, priority: int = 0) -> None:
        assert not ledger.apple, "MPS has one stream"
        self.id, self.index = next(_ids), index_of(device)
        self.clock: Clock = Counter()

    def catch_up(self) -> Clock:
        """The clock, once it includes what the calling thread has waited for."""
        _merge(self.clock, _published)
        _merge(self.clock, local.seen)
        return self.clock

    def tick(self) -> int:
        issued[self.id] = self.catch_up()[self.id] = issued[self.id] + 1
        return issued[self.id]

    def wait_event(self, event: "Event") -> None:
        with ledger.lock:
            _merge(self.clock, event.clock)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def record_event(self) -> "Event":
        event = Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        host_wait(self.clock)


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        assert not (blocking and ledger.intel), "torch.xpu.Event takes no such argument"
        self.clock: Clock = Counter()

    def record(self, stream: Stream | None = None) -> None:
        with ledger.lock:
            self.clock = (stream or local.stream).catch_up().copy()

    def synchronize(self) -> None:
        host_wait(self.clock, publish=False)

    def query(self) -> bool:
        """The device is as slow as it may be: work finishes only when the host waits for it."""
        with ledger.lock:
            done = self.clock <= finished
            if done:
                _merge(local.seen, self.clock)
            return done


defaults = Stream(0), Stream(1)


class _Local(threading.local):
    def __init__(self) -> None:
        self.index, self.streams = 0, list(defaults)
        self.seen: Clock = Counter()
        self.error: str | None = None  # CUDA keeps its last error for each thread.

    @property
    def stream(self) -> Stream:
        return self.streams[self.index]


local = _Local()


def host_wait(clock: Clock, publish: bool = True) -> None:
    with ledger.lock:
        ledger.syncs[threading.current_thread()] += 1
        _merge(finished, clock)
        _merge(_published if publish else local.seen, clock)
        pinned.retire(finished)
