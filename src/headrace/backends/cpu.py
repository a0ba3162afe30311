"""The CPU: RAM is the device, and nothing is asynchronous."""

from collections.abc import Sequence

import torch

from headrace.backends import host
from headrace.backends.base import Event


class CpuBackend:
    has_vram = False
    shares_ram = False
    for_rings = False
    has_fp8 = True
    has_stamps = False
    queues_copies = False
    defers_copies = False
    overcommits = True

    def __init__(self, device: torch.device, pin: bool) -> None:
        self.device = device

    def allocate(self, nbytes: int, misalignment: int = 0) -> torch.Tensor:
        return host.as_tensor(host.map_pages(misalignment + nbytes, populate=self.for_rings), misalignment)

    allocate_host = allocate

    def copy(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], after: Sequence[Event]) -> None:
        for destination, source in pairs:
            destination.copy_(source)

    def mark(self) -> None:
        return None

    def stamp(self, copying: bool = False) -> None:
        return None

    def wait_for(self, event: Event | None) -> None:
        return None

    def is_capturing(self) -> bool:
        return False

    def memory(self) -> tuple[int, int]:
        return host.memory()

    def allocated(self, restart: bool = False) -> None:
        return None

    def empty_cache(self) -> None:
        host.trim_heap()
