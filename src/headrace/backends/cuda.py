"""CUDA: a copy stream, events, and host memory pinned at its exact size.

Everything goes through the device's torch module, so the simulated GPU of the tests runs this file too.
"""

import contextlib
import logging
import math
import mmap
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from headrace.backends import host
from headrace.backends.base import Event, Stamp

log = logging.getLogger("headrace")

_pinned: dict[int, mmap.mmap] = {}
"""By address. Held here, pages cannot be unmapped while they are pinned, whenever Ctrl-C comes."""


class CudaBackend:
    has_vram = True
    shares_ram = False
    has_fp8 = True

    def __init__(self, device: torch.device, pin: bool) -> None:
        self.device, self._index = device, device.index  # torch takes several microseconds longer over a device.
        self._api: Any = torch.get_device_module(device)
        self._copies = self._api.Stream(device)
        self._computation = self._api.current_stream(device)
        self._pin = self.queues_copies = pin
        self.has_stamps = hasattr(self._api.Event, "elapsed_time")
        with torch.inference_mode(False):
            self._probe = self.allocate(1)

    def allocate(self, nbytes: int, skew: int = 0) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def allocate_host(self, nbytes: int, skew: int = 0) -> torch.Tensor:
        # `pin_memory()` would round up to a power of two, and keep the memory after we drop it.
        pages = host.map_pages(skew + nbytes)
        data = host.as_tensor(pages, skew)
        if not (self._pin and self._register(data, data.data_ptr() - skew, pages)):
            self.queues_copies = False
        return data

    def _register(self, data: torch.Tensor, address: int, pages: mmap.mmap) -> bool:
        if (most := host.most_pinned()) < math.inf and sum(map(len, _pinned.copy().values())) + len(pages) > most:
            return False
        weakref.finalize(data.untyped_storage(), self._unregister, address, os.getpid()).atexit = False
        _pinned[address] = pages
        portable = 1  # cudaHostRegisterPortable: pinned for every device.
        with self._api.device(self.device):
            if self._succeeded(self._api.cudart().cudaHostRegister(address, len(pages), portable)):
                return True
        del _pinned[address]
        log.info("The system refused to pin more memory. Copies from the rest will be slower.")
        self._pin = False
        return False

    def _unregister(self, address: int, pid: int) -> None:
        if pid == os.getpid() and address in _pinned:  # A forked child must not touch CUDA.
            with self._api.device(self.device):
                self._copies.synchronize()
                self._succeeded(self._api.cudart().cudaHostUnregister(address))
            del _pinned[address]

    def _succeeded(self, status: Any) -> bool:
        if int(status):  # The runtime remembers a failure, and the next kernel launch would report it as its own.
            with contextlib.suppress(RuntimeError):
                self._probe.add_(1)
        return not int(status)

    def copy(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], after: Sequence[Event]) -> Event:
        callers = self._api.current_stream(self._index)
        try:
            with self._api.device(self._index), self._api.stream(self._copies):
                for event in after:
                    self._copies.wait_event(event)
                for destination, source in pairs:
                    destination.copy_(source, non_blocking=True)
                return self._record(self._copies)
        except KeyboardInterrupt:  # It may have come while the streams were being switched.
            with self._api.device(self._index):
                self._api.set_stream(callers)
            raise

    def mark(self) -> Event:
        return self._record(self._current())

    def _current(self) -> Any:
        """The caller's stream. One that takes over from another comes after it, so that a mark covers both."""
        stream = self._api.current_stream(self._index)
        if stream != self._computation:
            stream.wait_stream(self._computation)
            self._computation = stream
        return stream

    def _record(self, stream: Any) -> Event:
        event = self._api.Event(blocking=True)  # A thread that waits for it sleeps instead of spinning.
        event.record(stream)
        return event

    def stamp(self, copying: bool = False) -> Stamp | None:
        if not copying and self.is_capturing():
            return None
        event = self._api.Event(enable_timing=True)
        event.record(self._copies if copying else self._api.current_stream(self._index))
        return event

    def wait_for(self, event: Event | None) -> None:
        if event is not None:
            self._current().wait_event(event)

    def is_capturing(self) -> bool:
        return bool(self._api.is_current_stream_capturing())

    def memory(self) -> tuple[int, int]:
        free, total = self._api.mem_get_info(self.device)
        allocated = self._api.memory_allocated(self.device)
        cached = self._api.memory_reserved(self.device) - allocated
        allowed = int(total * self._api.get_per_process_memory_fraction(self.device))
        return max(min(free + cached, allowed - allocated), 0), total

    def allocated(self, restart: bool = False) -> tuple[int, int]:
        if restart:
            self._api.reset_peak_memory_stats(self.device)
        return self._api.memory_allocated(self.device), self._api.max_memory_allocated(self.device)

    def empty_cache(self) -> None:
        self._api.empty_cache()
