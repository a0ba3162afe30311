"""Intel's GPUs. `torch.xpu` has the streams, events and allocator of `torch.cuda`, but cannot pin a range of RAM."""

import contextlib
from typing import Any

import torch

from headrace.backends.cuda import CudaBackend


class XpuBackend(CudaBackend):
    _non_blocking = False
    """Or torch would stage each copy in pinned RAM of its own, which it keeps and no budget counts."""

    def __init__(self, device: torch.device, pin: bool) -> None:
        super().__init__(device, pin=False)

    def _is_integrated(self, properties: Any) -> bool:
        return getattr(properties, "is_integrated_gpu", False)  # torch 2.11 does not tell.

    def _event(self) -> Any:
        return self._api.Event()

    def _driver_memory(self) -> tuple[int, int]:
        """Some drivers refuse to say what is free, and others always give the same answer."""
        total = self._api.get_device_properties(self.device).total_memory
        free = total - self._api.memory_reserved(self.device)
        with contextlib.suppress(RuntimeError):
            free = min(free, self._api.mem_get_info(self.device)[0])
        return free, total

    def used_by_all(self) -> None:
        return None
