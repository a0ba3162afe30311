"""Allocates the memory that counts against a budget, and counts it and the bytes that move."""

import weakref
from dataclasses import dataclass

import torch

from headrace.backends import Backend
from headrace.torch_private import outside_inference_mode
from headrace.transfer.journal import Journal
from headrace.transfer.reader import Speedometer


@dataclass
class Gauge:
    held: int = 0
    peak: int = 0

    def add(self, nbytes: int) -> None:
        self.held += nbytes
        self.peak = max(self.peak, self.held)


class Claim:
    """Counts memory that others allocated, for as long as this object lives."""

    def __init__(self, gauge: Gauge, nbytes: int) -> None:
        weakref.finalize(self, gauge.add, -nbytes).atexit = False
        gauge.add(nbytes)


class Ledger:
    """Memory counts from its allocation until the last tensor that points into it is gone, whoever has that."""

    def __init__(self) -> None:
        self.ram, self.vram, self.vram2 = Gauge(), Gauge(), Gauge()
        self.offload_device: torch.device | None = None
        self.bytes_read = self.bytes_to_device = self.misses = 0
        self.stall_seconds = 0.0
        self.journal, self.disk_speed = Journal(), Speedometer()
        self._counted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def gauge(self, device: torch.device) -> Gauge:
        return self.ram if device.type == "cpu" else self.vram2 if device == self.offload_device else self.vram

    def count(self, data: torch.Tensor) -> torch.Tensor:
        if not self.counts(data):
            gauge, storage = self.gauge(data.device), data.untyped_storage()
            self._counted.add(storage)
            weakref.finalize(storage, gauge.add, -data.numel()).atexit = False
            gauge.add(data.numel())
        return data

    def counts(self, data: torch.Tensor | None) -> bool:
        return data is not None and data.untyped_storage() in self._counted

    def on_device(self, backend: Backend, nbytes: int, misalignment: int = 0) -> torch.Tensor:
        with outside_inference_mode():
            return self.count(backend.allocate(nbytes, misalignment))

    def on_host(self, backend: Backend, nbytes: int, misalignment: int = 0) -> torch.Tensor:
        with outside_inference_mode():
            return self.count(backend.allocate_host(nbytes, misalignment))
