"""Has torch's idle CPU threads sleep, where they would spin on the cores that reading needs.

On a virtual machine, and from the page cache, a read is a copy that takes a core. GNU OpenMP has no call for its wait
policy, but hardly spins while it has more threads than there are CPUs (see GOMP_SPINCOUNT in its manual). So a second
team of threads, which does nothing, has that effect just where cores are short. Results stay as they are.
"""

import weakref

import torch

from headrace.transfer.workers import Workers

ELEMENTS_FOR_A_TEAM = 1 << 17


class PassiveWaiting:
    """In force for as long as this object lives."""

    def __init__(self) -> None:
        leader = Workers("openmp", 1)
        weakref.finalize(self, leader.stop)
        leader.submit(lambda: torch.ones(ELEMENTS_FOR_A_TEAM, dtype=torch.uint8, device="cpu")).wait()
