"""Apple's GPUs: one memory, one stream, and an API that crashes when two threads use it at once.

So reader threads only fill RAM, and the computing thread makes each copy when it needs the result.
Everything goes through the device's torch module, so the simulated GPU of the tests runs this file too.
"""

from collections.abc import Sequence
from typing import Any

import torch

from headrace.backends import host
from headrace.backends.base import Event


class _PendingCopy:
    """Holds its sources until it is made, so that their memory cannot be used again too early."""

    def __init__(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
        self._pairs = pairs

    def make(self) -> None:
        # Blocking, because a copy that is not reads its source later, without keeping it alive.
        for destination, source in self._pairs:
            destination.copy_(source)
        self._pairs = ()

    def synchronize(self) -> None:
        """Readers wait here before they refill a source. It is free only when the copy is over."""


class MpsBackend:
    has_vram = True
    shares_ram = True
    for_rings = False
    has_fp8 = False
    has_stamps = False
    queues_copies = True
    defers_copies = True
    overcommits = True

    def __init__(self, device: torch.device, pin: bool) -> None:
        self.device = device
        self._api: Any = torch.get_device_module(device)

    def allocate(self, nbytes: int, misalignment: int = 0) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def allocate_host(self, nbytes: int, misalignment: int = 0) -> torch.Tensor:
        return host.as_tensor(host.map_pages(misalignment + nbytes, populate=self.for_rings), misalignment)

    def copy(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], after: Sequence[Event]) -> Event:
        return _PendingCopy(pairs)

    def mark(self) -> None:
        """With one stream, a copy always comes after the computation that was queued before it."""

    def stamp(self, copying: bool = False) -> None:
        """Reading the time of an MPS event waits for the device."""

    def wait_for(self, event: Event | None) -> None:
        if isinstance(event, _PendingCopy):
            event.make()

    def is_capturing(self) -> bool:
        return False

    def memory(self) -> tuple[int, int]:
        # The allocator raises only far beyond the recommended size, when the system is already swapping.
        total, allocated = self._api.recommended_max_memory(), self._api.current_allocated_memory()
        cached = max(self._api.driver_allocated_memory() - allocated, 0)
        return max(min(total - allocated, host.memory()[0] + cached), 0), total

    def allocated(self, restart: bool = False) -> None:
        """`torch.mps` keeps no peak."""

    def empty_cache(self) -> None:
        self._api.empty_cache()
