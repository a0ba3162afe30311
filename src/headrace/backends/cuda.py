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
from pathlib import Path
from typing import Any

import psutil
import torch

from headrace.backends import host
from headrace.backends.base import Event, Stamp
from headrace.torch_private import outside_inference_mode

log = logging.getLogger("headrace")

PCI_DEVICES = Path("/sys/bus/pci/devices")

_pinned: dict[int, mmap.mmap] = {}
"""By address. Held here, pages cannot be unmapped while they are pinned, whenever Ctrl-C comes."""


def _pinned_bytes() -> int:
    return sum(map(len, _pinned.copy().values()))


class CudaBackend:
    has_vram = True
    for_rings = False
    has_fp8 = True
    defers_copies = False
    _non_blocking = True

    def __init__(self, device: torch.device, pin: bool) -> None:
        self.device, self._index = device, device.index  # torch takes several microseconds longer over a device.
        self._api: Any = torch.get_device_module(device)
        self._copies = self._api.Stream(device)
        self._computation = self._api.current_stream(device)
        self._pin = self.queues_copies = pin
        self._refused_at = math.inf
        """How much would have been pinned in all, had the driver not refused."""
        self._unpinnable: dict[int, None] = {}
        """The addresses of pinned memory that gives way to rings."""
        properties = self._api.get_device_properties(device)
        # An integrated GPU with more memory than the system sees has had it set aside by the firmware.
        is_set_aside = properties.total_memory > psutil.virtual_memory().total * 1.01
        self.shares_ram = self._is_integrated(properties) and not is_set_aside
        self._has_wddm = host.has_wddm()
        self.overcommits = self.shares_ram or self._has_wddm
        self.has_stamps = hasattr(self._api.Event, "elapsed_time")
        with outside_inference_mode():
            self._probe = self.allocate(1)

    def _is_integrated(self, properties: Any) -> bool:
        return bool(properties.is_integrated)

    def allocate(self, nbytes: int, misalignment: int = 0) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def allocate_host(self, nbytes: int, misalignment: int = 0) -> torch.Tensor:
        # `pin_memory()` would round up to a power of two, and keep the memory after we drop it.
        pages = host.map_pages(misalignment + nbytes, populate=self.for_rings)
        data = host.as_tensor(pages, misalignment)
        if not (self._pin and self._register(data, data.data_ptr() - misalignment, pages)):
            self.queues_copies = False
        return data

    def _register(self, data: torch.Tensor, address: int, pages: mmap.mmap) -> bool:
        weakref.finalize(data.untyped_storage(), self._unregister, address, os.getpid()).atexit = False
        if not self.for_rings:
            return self._try_to_pin(address, pages, gives_way=True)
        if self._try_to_pin(address, pages, gives_way=False):
            return True
        unpinned = self._unpin(len(pages))
        if unpinned and self._try_to_pin(address, pages, gives_way=False):
            return True
        for other in unpinned:  # The ring is too large even so.
            self._try_to_pin(*other, gives_way=True)
        return False

    def _try_to_pin(self, address: int, pages: mmap.mmap, gives_way: bool) -> bool:
        most = min(host.most_pinned(), self._refused_at - 1 if gives_way else math.inf)
        if most < math.inf and _pinned_bytes() + len(pages) > most:
            return False
        _pinned[address] = pages
        portable = 1  # cudaHostRegisterPortable: pinned for every device.
        with self._api.device(self.device):
            if self._succeeded(self._api.cudart().cudaHostRegister(address, len(pages), portable)):
                if gives_way:
                    self._unpinnable[address] = None
                return True
        self._refused_at = _pinned_bytes()
        del _pinned[address]
        log.info("The system refused to pin more memory. Copies from the rest will be slower.")
        return False

    def _unpin(self, nbytes: int) -> list[tuple[int, mmap.mmap]]:
        """Unpin so many bytes of what gives way, the latest first, or all there is."""
        unpinned = []
        for address in reversed(self._unpinnable.copy()):
            if nbytes > 0 and (pages := _pinned.get(address)):
                self._unregister(address, os.getpid())
                unpinned.append((address, pages))
                self.queues_copies, nbytes = False, nbytes - len(pages)
        return unpinned

    def _unregister(self, address: int, pid: int) -> None:
        if pid == os.getpid() and address in _pinned:  # A forked child must not touch CUDA.
            with self._api.device(self.device):
                self._copies.synchronize()
                self._succeeded(self._api.cudart().cudaHostUnregister(address))
            self._unpinnable.pop(address, None)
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
                    destination.copy_(source, non_blocking=self._non_blocking)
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
        event = self._event()
        event.record(stream)
        return event

    def _event(self) -> Any:
        return self._api.Event(blocking=True)  # A thread that waits for it sleeps instead of spinning.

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
        free, total = self._driver_memory()
        if self.shares_ram:  # The driver counts the page cache as used, though that gives way.
            free = host.memory()[0]
        elif (self._has_wddm or torch.version.hip) and (used := self.used_by_all()) is not None:
            free = min(free, total - used)
        allocated = self._api.memory_allocated(self.device)
        cached = self._api.memory_reserved(self.device) - allocated
        allowed = int(total * self._api.get_per_process_memory_fraction(self.device))
        return max(min(free + cached, allowed - allocated), 0), total

    def _driver_memory(self) -> tuple[int, int]:
        return self._api.mem_get_info(self.device)

    def used_by_all(self) -> int | None:
        """The VRAM that all programs use, or None if it cannot be had.

        `mem_get_info` overlooks other programs under WDDM, and with AMD's Linux driver those that only draw.
        """
        try:
            if torch.version.hip:  # torch would ask AMD SMI, which is not installed with it.
                card = self._api.get_device_properties(self.device)
                address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
                return int((PCI_DEVICES / address / "mem_info_vram_used").read_text())
            return self._api.device_memory_used(self.device)
        except Exception:  # NVML has error classes of its own, and may not be there to import. Only Linux has sysfs.
            return None

    def allocated(self, restart: bool = False) -> tuple[int, int]:
        if restart:
            self._api.reset_peak_memory_stats(self.device)
        return self._api.memory_allocated(self.device), self._api.max_memory_allocated(self.device)

    def empty_cache(self) -> None:
        self._api.empty_cache()
