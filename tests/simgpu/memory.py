"""Device memory: a capped allocator, and which streams have touched which bytes.

CUDA's allocator hands a freed block to the same stream again at once. This one assumes the worst of that: every new
allocation was in use by its stream's latest work, and every freed one is part of its stream's next.
"""

import bisect
import weakref
from collections import Counter, defaultdict, deque
from typing import Any

import numpy as np
import torch

from simgpu import streams
from simgpu.ledger import ledger

ALIGNMENT = 512
POISON = 0xFF  # NaN in every float type.


class Allocation:
    def __init__(self, nbytes: int, stream: int, index: int) -> None:
        self.index = index
        self.bytes = np.full(nbytes + ALIGNMENT, POISON, np.uint8)
        self.start = _round_up(self.bytes.__array_interface__["data"][0])
        self.end = self.start + nbytes
        self.counted = nbytes
        self.stream = stream
        # For each stream, the last tick at which it touched (start, end, writes), oldest first.
        self.history: dict[int, dict[tuple[int, int, bool], int]] = {}
        if streams.issued[stream] > streams.finished[stream]:
            self.history[stream] = {(self.start, self.end, True): streams.issued[stream]}
        self.born = streams.issued[stream]


_starts: list[int] = []
_live: dict[int, Allocation] = {}
_dead: deque[Allocation] = deque()  # Finalizers run at any moment, so they only leave a note here.
_poisoned: deque[Allocation] = deque(maxlen=16)  # Kept a while, so that a stale address reads NaN.
_freed_in_use: defaultdict[int, streams.Clock] = defaultdict(Counter)


def _round_up(number: int) -> int:
    return -(-number // ALIGNMENT) * ALIGNMENT


def allocate(nbytes: int, index: int) -> torch.UntypedStorage:
    device, pool = torch.device("sim", index), ledger.memory_of(index)
    if nbytes == 0:
        return torch._C._construct_storage_from_data_pointer(0, device, 0)
    size, stream = _round_up(nbytes), streams.local.streams[index]
    with ledger.lock:
        collect()
        room = min(pool.capacity - pool.taken, int(pool.capacity * pool.fraction)) - pool.allocated
        if size > room and ledger.wddm:
            ledger.paged = max(ledger.paged, size - room)
        elif size > room:
            raise torch.OutOfMemoryError(f"sim out of memory. Tried to allocate {size} bytes; {max(room, 0)} are free.")
        for other, tick in _freed_in_use.pop(stream.id, {}).items():
            if tick > max(stream.clock[other], streams.finished[other]):
                ledger.report(f"stream {stream.id} reuses memory that was freed while stream {other} was using it")
        allocation = Allocation(size, stream.id, index)
        _live[allocation.start] = allocation
        bisect.insort(_starts, allocation.start)
        pool.allocated += size
        pool.peak, pool.reserved = max(pool.peak, pool.allocated), max(pool.reserved, pool.allocated)
    storage = torch._C._construct_storage_from_data_pointer(allocation.start, device, nbytes)
    weakref.finalize(storage, _dead.append, allocation).atexit = False
    return storage


def new_storage(cls: type, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
    """`UntypedStorage.__new__`. torch's own would call a C++ allocator that this device lacks, and crash."""
    device = kwargs.get("device")
    if device is not None and torch.device(device).type == "sim":
        return allocate(args[0] if args else 0, streams.index_of(device))
    return torch._C.StorageBase.__new__(cls, *args, **kwargs)


def collect() -> None:
    """Take back the memory of storages that have died."""
    while _dead:
        allocation = _dead.popleft()
        del _live[allocation.start], _starts[bisect.bisect_left(_starts, allocation.start)]
        ledger.memory_of(allocation.index).allocated -= allocation.counted
        allocation.bytes.fill(POISON)
        _poisoned.append(allocation)
        for other, touches in allocation.history.items():
            if other != allocation.stream:
                in_use = _freed_in_use[allocation.stream]
                in_use[other] = max(in_use[other], *touches.values())


def find(address: int) -> Allocation:
    index = bisect.bisect_right(_starts, address) - 1
    if index < 0 or address >= _live[_starts[index]].end:
        raise RuntimeError("sim error: an illegal memory access was encountered")
    return _live[_starts[index]]


def touch(start: int, end: int, writes: bool, stream: streams.Stream, name: str) -> None:
    """Note that the stream's latest work uses these bytes, and report other streams' work that it may overlap."""
    allocation = find(start)
    for other, touches in allocation.history.items():
        if other == stream.id:
            continue
        for (low, high, wrote), tick in reversed(touches.items()):
            if tick <= stream.clock[other]:
                break
            if low < end and start < high and (writes or wrote):
                fresh = other == allocation.stream and tick == allocation.born
                ledger.report(
                    f"{name} on stream {stream.id} {'overwrites' if writes else 'reads'} bytes that stream {other} "
                    f"{'allocated' if fresh else 'wrote' if wrote else 'read'}, without waiting for it"
                )
                break
    touches = allocation.history.setdefault(stream.id, {})
    touches.pop((start, end, writes), None)
    touches[start, end, writes] = stream.clock[stream.id]


def forget() -> None:
    collect()
    for allocation in _live.values():
        allocation.counted = 0
