"""A weight: bytes under a budget, the places in modules that refer to them, and where the plan wants them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from headrace.planning.plan import WeightSize
from headrace.tensors.file import File
from headrace.tensors.source import Stored
from headrace.tensors.storage import LazyStorage
from headrace.transfer.batch import Origin, room_for


@dataclass(eq=False, slots=True)
class Slot:
    """An entry in a module's parameters or buffers."""

    entries: dict[str, Any]
    name: str
    placeholder: Any
    module_id: int
    bindable: bool
    """Whether an ordinary tensor may stand there while a compiled block runs."""


@dataclass(eq=False, slots=True)
class Weight:
    """One storage, however many names and views the model has for it. Where its bytes are now, the storage knows."""

    name: str
    component: str
    storage: LazyStorage
    slots: list[Slot] = field(default_factory=list)
    keep: bool = False
    stream: bool = False
    dequantizes: bool = False
    """Whether every use needs room for the values, if the bytes are packed."""
    rank: float = 0.0
    """Its place in a pass."""
    uses: float = 1.0
    """How often a pass needs it."""
    block: int = 0
    on_device: bool = False
    below: torch.device | None = None
    """With `on_device`, where the plan wants it: the CPU or a second GPU, which then has the storage's `host`."""

    def origin(self) -> Origin | None:
        return self.storage.held_source if self.storage.host is None else self.storage.host

    def size(self) -> WeightSize:
        nbytes, source = self.storage.held_bytes, self.storage.held_source
        leaves = [leaf.nbytes for leaf in source.leaves()] if source else [nbytes]
        scratch = 0 if source is None or isinstance(source, Stored) else room_for([nbytes])
        dequantized = room_for([self.storage.nbytes]) if self.storage.packed and self.dequantizes else 0
        return WeightSize(self.name, nbytes, sum(leaves), room_for(leaves), scratch, source is not None, dequantized)


def files_of(weights: Iterable[Weight]) -> set[File]:
    return {file for weight in weights if (source := weight.storage.source) for file in source.files()}
