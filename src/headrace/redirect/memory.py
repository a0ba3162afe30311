"""The target's memory. On the CPU, what counts as allocated is the process's resident memory."""

from collections import Counter

import psutil
import torch

from headrace.backends import backend_for
from headrace.redirect.target import api, is_gpu, target

CROWDED = 0.85
"""The share of the GPU's memory beyond which its cache is emptied, if that frees at least `WORTH_FREEING` of it."""
WORTH_FREEING = 0.05

_peaks: Counter[tuple[torch.device, str]] = Counter()


def usage() -> dict[str, int]:
    """Bytes "allocated" and "reserved". Neither device keeps a peak, so ours is the most seen here."""
    if is_gpu():
        now = {"allocated": api().current_allocated_memory(), "reserved": api().driver_allocated_memory()}
    else:
        now = dict.fromkeys(("allocated", "reserved"), psutil.Process().memory_info().rss)
    for kind, nbytes in now.items():
        _peaks[target(), kind] = max(_peaks[target(), kind], nbytes)
    return now


def peak(kind: str) -> int:
    usage()
    return _peaks[target(), kind]


def reset_peaks(device: object = None) -> None:
    _peaks.clear()


def stats(device: object = None) -> dict[str, int]:
    now = {f"{kind}_bytes.all.current": nbytes for kind, nbytes in usage().items()}
    peaks = {f"{kind}_bytes.all.peak": peak(kind) for kind in ("allocated", "reserved")}
    return Counter(now | peaks)  # CUDA's other counts, such as of retries, are zero.


def free_and_total(device: object = None) -> tuple[int, int]:
    return backend_for(target(), pin=False).memory()


def empty_cache() -> None:
    backend_for(target(), pin=False).empty_cache()


def watch() -> None:
    """Called every so often. The cache of MPS is RAM that the system would rather swap than take back."""
    now = usage()
    if is_gpu():
        total = api().recommended_max_memory()
        if now["reserved"] > CROWDED * total and now["reserved"] - now["allocated"] > WORTH_FREEING * total:
            empty_cache()
