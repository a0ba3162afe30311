"""Has torch's idle CPU threads sleep, where they would spin on the cores that reading needs.

On a virtual machine, and from the page cache, a read is a copy that takes a core. GNU OpenMP has no call for its wait
policy, but hardly spins while it has more threads than there are CPUs (see GOMP_SPINCOUNT in its manual). So a second
team of threads, which does nothing, has that effect just where cores are short. Results stay as they are.
"""

import threading
import weakref
from collections.abc import Callable

import torch

ELEMENTS_FOR_A_TEAM = 1 << 17
LOOK_EVERY = 1.0
"""In seconds."""


class PassiveWaiting:
    """In force until this object is gone, or `progress` stands still."""

    def __init__(self, progress: Callable[[], float]) -> None:
        in_use = threading.Lock()
        in_use.acquire()
        self._leader = threading.Thread(target=_lead, args=(in_use, progress), name="headrace-openmp", daemon=True)
        self._leader.start()
        weakref.finalize(self, in_use.release)

    @property
    def is_in_force(self) -> bool:
        return self._leader.is_alive()


def _lead(in_use: threading.Lock, progress: Callable[[], float]) -> None:
    """A team lasts as long as the thread that started it."""
    torch.ones(ELEMENTS_FOR_A_TEAM, dtype=torch.uint8, device="cpu")
    before = progress()
    while not in_use.acquire(timeout=LOOK_EVERY) and (now := progress()) != before:
        before = now
