"""What a workload is made of. Workloads are sent to other processes, so their callables must pickle."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import torch

from benchmarks import gpu

if TYPE_CHECKING:
    from benchmarks.results import Outcome

MB = 10**6
GB = 10**9

Step = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Model:
    """A checkpoint folder, and the class that loads it."""

    folder: Path
    library: str
    class_name: str
    dtype: ClassVar[torch.dtype | None] = torch.bfloat16

    @property
    def source(self) -> Path:
        """What a user would name to load it."""
        return self.folder

    @property
    def files(self) -> list[Path]:
        return sorted(self.folder.glob("*.safetensors"))

    @property
    def nbytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def import_class(self) -> type:
        return getattr(importlib.import_module(self.library), self.class_name)


@dataclass(frozen=True)
class Gguf(Model):
    """A folder with one GGUF file, which is run in the default dtype."""

    library: str = "transformers"
    class_name: str = "PreTrainedModel"
    dtype = None

    @property
    def source(self) -> Path:
        return self.folder / "model.gguf"

    @property
    def files(self) -> list[Path]:
        return [self.source]


@dataclass(frozen=True)
class Target:
    """A goal. `judge` returns what was measured and whether it meets the goal; KeyError means not measured."""

    text: str
    judge: Callable[[Outcome], tuple[str, bool]]


@dataclass(frozen=True)
class Case:
    """One kind of pass. `prepare(model, device)` returns the step to time, whose output is the same at every call."""

    name: str
    prepare: Callable[[torch.nn.Module, str], Step]
    passes: int  # Timed in each round.
    targets: Sequence[Target] = ()
    sweeps: float = 1  # How often a step must go through the weights. 0 where that is not known beforehand.
    tokens: int = 1  # Where a step generates several tokens, times and bytes are divided by their number.
    # Above 0, the step takes a position and differs with it, and a cache has this many positions to settle on.
    settling: int = 0
    long: bool = False  # So long that neither a warm-up nor a head start matters, so every pass is timed.


@dataclass(frozen=True)
class Contender:
    """One way to run the model. `load(workload, scratch)` may write offload files under `scratch`."""

    name: str
    load: Callable[[Workload, Path], torch.nn.Module]
    imports: Sequence[str] = ()
    peer: bool = False
    reads_ahead: bool = False  # Or has a cache that learns. Its passes then follow each other without a pause.
    same_output: bool = True  # False where it computes something else on purpose.
    note: str = ""
    model: Model | None = None  # In place of the workload's.

    def missing(self) -> list[str]:
        return [name for name in self.imports if importlib.util.find_spec(name.partition(".")[0]) is None]


@dataclass(frozen=True)
class Workload:
    """A model in a budget, the passes to time, and who runs them."""

    title: str
    model: Model
    cases: Sequence[Case]
    contenders: Sequence[Contender]
    ram: int | None = None  # None: as much as a contender likes, so the disk plays no part.
    vram: int | None = None  # None: on the CPU.
    free: int | None = None  # In place of a budget: the rest of the machine's RAM is taken away.
    rounds: int = 3
    in_turn: bool = False  # One contender alive at a time, where they don't all fit.
    reference: str = "plain"  # Whose output the others must equal.
    exact: bool = True  # False where they round in other ways: then their distance from it is reported.

    @property
    def device(self) -> str:
        return "cpu" if self.vram is None else gpu.device()

    @property
    def least_bytes(self) -> dict[str, int]:
        """The least that any offloader must move over each link in one sweep through the weights."""
        links = {}
        if self.vram is not None:
            links["bus"] = max(self.model.nbytes - self.vram, 0)
        if self.ram is not None:
            links["disk"] = max(self.model.nbytes - (self.vram or 0) - self.ram, 0)
        if self.free is not None:
            links["disk"] = max(self.model.nbytes - self.free, 0)
        return links
