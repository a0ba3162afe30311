"""The closing line of a run: speed, bandwidth and peak memory."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_GB = 1e9


def _peak_resident() -> int:
    """The most RAM that the process has held, by the system's count."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # There, getrusage starts from the peak of the process that started this one.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@dataclass
class _Span:
    count: int = 0
    seconds: float = 0.0
    bytes_read: int = 0


class Meter:
    """Measures only while the model works, and keeps the wait for each answer's first token out of the rates."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._first, self._rest = _Span(), _Span()
        self._span, self._answers = self._first, 0
        self._mark = self._now()

    def _now(self) -> tuple[float, int]:
        return time.perf_counter(), self._handle.stats().bytes_read

    def _lap(self) -> None:
        (started, read_before), self._mark = self._mark, self._now()
        self._span.seconds += self._mark[0] - started
        self._span.bytes_read += self._mark[1] - read_before

    @contextmanager
    def working(self) -> Iterator[None]:
        self._span, self._mark = self._first, self._now()
        try:
            yield
        finally:
            self._lap()

    def add(self, count: int) -> None:
        """That many tokens or steps have just been finished."""
        self._span.count += count
        if self._span is self._first:
            self._lap()
            self._span, self._answers = self._rest, self._answers + 1

    def summary(self, unit: str) -> str:
        """`unit` is "token" or "step"."""
        count, seconds = self._first.count + self._rest.count, self._first.seconds + self._rest.seconds
        parts = [f"{count} {unit}{'' if count == 1 else 's'} in {seconds:.1f} s"]
        span = self._rest if self._rest.count else self._first
        if self._rest.count and unit == "token":
            parts.append(f"the first after {self._first.seconds / self._answers:.2f} s")
        if span.count:
            rate = span.count / span.seconds
            parts.append(f"{rate:.2f} tokens/s" if unit == "token" else f"{1 / rate:.2f} s/step")
            parts.append(f"{span.bytes_read / span.seconds / _GB:.2f} GB/s read")
        stats = self._handle.stats()
        parts.append(f"peak memory {_peak_resident() / _GB:.2f} GB")
        peak = f"weights {stats.peak_ram_bytes / _GB:.2f} GB RAM"
        if stats.peak_vram_bytes:
            peak += f" + {stats.peak_vram_bytes / _GB:.2f} GB VRAM"
        if stats.peak_vram2_bytes:
            peak += f" + {stats.peak_vram2_bytes / _GB:.2f} GB on the second GPU"
        return ", ".join([*parts, peak])
