"""What the engine needs from a device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

import torch


class Event(Protocol):
    """A point in a device's queue of work."""

    def synchronize(self) -> None:
        """Block the calling thread until the device has passed this point."""


class Stamp(Event, Protocol):
    """An event that also tells the time."""

    def query(self) -> bool:
        """Whether the device has passed this point."""

    def elapsed_time(self, later: "Stamp") -> float:
        """In milliseconds, once both have passed."""


class Backend(Protocol):
    device: torch.device
    has_vram: bool
    """Whether tensors on the device are apart from those on the CPU, so that weights must be copied to it."""
    shares_ram: bool
    """Whether the device's memory is taken out of RAM, so that moving a weight to the CPU frees nothing."""
    has_fp8: bool
    """Whether the device can hold and convert fp8 tensors. Where it cannot, `fp8.decode` reads their bytes."""
    has_stamps: bool
    """Whether work is timed by `stamp`, and not by the host's clock."""
    queues_copies: bool
    """Whether `copy` returns at once, so that it needs no thread of its own."""
    defers_copies: bool
    """Whether a copy is made only in `wait_for`, so that one which is no longer wanted need not be waited for."""
    overcommits: bool
    """Whether allocating too much raises no error. The system pages instead, or ends the process."""
    for_rings: bool
    """While set, RAM is taken from the system at once, and is pinned even if other RAM must be unpinned for it."""

    def allocate(self, nbytes: int, misalignment: int = 0) -> torch.Tensor:
        """Bytes on the device, `misalignment` past a page boundary if that is the CPU.

        Work that is already queued may still be using them, so a copy into them must wait for a later `mark`.
        """

    def allocate_host(self, nbytes: int, misalignment: int = 0) -> torch.Tensor:
        """Bytes in RAM, from which `copy` is quick."""

    def copy(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], after: Sequence[Event]) -> Event | None:
        """Queue copies of (destination, source) beside the computation, to start once `after` have passed.

        Any thread may call this. The result must be given to `wait_for`, which is where MPS makes the copies.
        """

    def mark(self) -> Event | None:
        """The point that the computation queued so far will reach."""

    def stamp(self, copying: bool = False) -> Stamp | None:
        """Like `mark`, for timing the computation or the copies. None if they cannot be timed now."""

    def wait_for(self, event: Event | None) -> None:
        """Make the computation queued from now on wait for `event`, if possible without blocking the host."""

    def is_capturing(self) -> bool:
        """Whether the computation is being recorded as a graph, to be replayed without us."""

    def memory(self) -> tuple[int, int]:
        """Bytes that this process could still allocate on the device, and the device's total."""

    def allocated(self, restart: bool = False) -> tuple[int, int] | None:
        """The bytes in tensors now, and their most since the last restart. None where the device cannot tell."""

    def empty_cache(self) -> None:
        """Give the allocator's spare memory back to the device."""


@contextmanager
def making_rings(backend: Backend) -> Iterator[None]:
    """No thread may `copy` meanwhile."""
    try:
        backend.for_rings = True
        yield
    finally:
        backend.for_rings = False
