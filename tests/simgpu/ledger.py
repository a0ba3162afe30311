"""The device's limits, and everything that it counts."""

import threading
from collections import Counter
from types import SimpleNamespace
from typing import Any

MAX_RACES = 100


class Ledger:
    def __init__(self) -> None:
        # Guards all of the simulator's state. Re-entrant, because a finalizer may unpin memory at any moment.
        self.lock = threading.RLock()
        self.reset(1 << 30, None)

    def reset(self, capacity: int, pin_limit: int | None) -> None:
        self.capacity = capacity
        self.pin_limit = pin_limit
        self.apple = False
        self.opaque_addresses = False
        self.missing_dtypes: set[object] = set()
        self.wddm = False
        """As on Windows: `mem_get_info` overlooks other programs, and too much is paged instead of refused."""
        self.has_nvml = True
        self.paged = 0  # The most bytes that were beyond the device's memory at one time.
        self.integrated = False
        self.page_cache = 0  # An integrated GPU's driver counts it as used.
        self.capability = 9, 0
        self.intel = False
        """As `torch.xpu`, with a driver that does not tell what is free."""
        self.fraction = 1.0
        self.capturing = False
        self.taken = 0  # By another program.
        self.allocated = self.reserved = self.peak = 0
        self.pinned = 0
        self.to_device_pinned = self.to_device_pageable = self.to_host = 0
        self.empty_cache_calls = 0
        self.syncs: Counter[threading.Thread] = Counter()
        self.races: list[str] = []
        self.second = SimpleNamespace(capacity=0, taken=0, fraction=1.0, allocated=0, reserved=0, peak=0)
        """The memory of `sim:1`, which exists once it has a capacity."""
        self.between_devices = self.from_files = 0
        self.most_read: int | None = None  # By GPUDirect Storage, in one call.

    def memory_of(self, index: int) -> Any:
        return self.second if index else self

    def report(self, race: str) -> None:
        if len(self.races) < MAX_RACES:
            self.races.append(race)


ledger = Ledger()
