"""What a run measured, and the figures that follow from it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from benchmarks.spec import Case, Workload


def distance(output: np.ndarray, reference: np.ndarray) -> float:
    """The size of the difference, as a share of the reference's."""
    return float(np.linalg.norm(output - reference) / np.linalg.norm(reference))


@dataclass(frozen=True)
class Sample:
    """Timed passes of one contender in one case. Adding two pools them."""

    seconds: tuple[float, ...] = ()
    bytes_read: int = 0
    peak_ram: int = 0
    peak_vram: int = 0
    digests: frozenset[str] = frozenset()  # Each is "position:digest".
    last_output: np.ndarray | None = None  # Where the workload is not exact.

    def __add__(self, other: Sample) -> Sample:
        return Sample(
            self.seconds + other.seconds,
            self.bytes_read + other.bytes_read,
            max(self.peak_ram, other.peak_ram),
            max(self.peak_vram, other.peak_vram),
            self.digests | other.digests,
            other.last_output,
        )

    @property
    def time(self) -> float:
        return median(self.seconds)

    @property
    def read_per_pass(self) -> float:
        return self.bytes_read / len(self.seconds)


@dataclass
class Run:
    workload: Workload
    samples: dict[str, dict[str, Sample]] = field(default_factory=lambda: defaultdict(dict))  # By case, contender.
    rates: dict[str, dict[str, list[float]]] = field(default_factory=lambda: defaultdict(dict))  # By link, setting.
    notes: list[str] = field(default_factory=list)
    failed: bool = False

    def bandwidth(self, link: str) -> tuple[float, str]:
        """The bytes a second of the link's best setting, and that setting."""
        return max((median(rates), setting) for setting, rates in self.rates[link].items())


@dataclass(frozen=True)
class Outcome:
    """One case of a run. Whatever needs a contender that did not run raises KeyError."""

    run: Run
    case: Case

    @property
    def samples(self) -> dict[str, Sample]:
        return self.run.samples[self.case.name]

    @property
    def transfer_seconds(self) -> dict[str, float]:
        least = self.run.workload.least_bytes
        return {link: self.case.sweeps * nbytes / self.run.bandwidth(link)[0] for link, nbytes in least.items()}

    @property
    def limit(self) -> float:
        return max(self.samples["plain"].time, *self.transfer_seconds.values())

    @property
    def best_peer(self) -> str:
        peers = [each.name for each in self.run.workload.contenders if each.peer and each.name in self.samples]
        if not peers:
            raise KeyError("peer")
        return min(peers, key=lambda name: self.samples[name].time)

    def share_of_limit(self, name: str) -> float:
        return self.limit / self.samples[name].time

    def distance(self, name: str) -> float:
        return distance(self.samples[name].last_output, self.samples[self.run.workload.reference].last_output)

    def identical(self, name: str) -> bool:
        """Whether every timed pass gave the reference's output, bit for bit."""
        both = self.samples[name].digests | self.samples[self.run.workload.reference].digests
        return len(both) == len({digest.rpartition(":")[0] for digest in both})
