"""A checkpoint as a mapping of names to lazy tensors."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch

from headrace.formats.gguf import HALVES
from headrace.formats.locate import read_entries
from headrace.formats.pickled import Pickled
from headrace.quantization.ggml import FORMATS
from headrace.quantization.packed import from_halves
from headrace.quantization.schemes.comfy import markers_in_header
from headrace.quantization.schemes.folding import by_module, companions
from headrace.quantization.schemes.table import CODE_DTYPES
from headrace.tensors.file import Entry
from headrace.tensors.layout import CPU, Layout
from headrace.tensors.lazy import from_source, recipe_of
from headrace.tensors.source import Source, Stored
from headrace.tensors.spill import Spill
from headrace.tensors.subclass import inner_names, rebuilt
from headrace.torch_private import tree_map_only


class Checkpoint(Mapping[str, Any]):
    """Read-only. Each look-up gives a new lazy tensor, so writing to one changes neither the file nor the mapping."""

    def __init__(
        self, path: str | os.PathLike[str], variant: str | None = None, mapped: bool = False, whole: bool = False
    ) -> None:
        """`whole` includes what lies beside the `state_dict` entry in a file of torch.save.

        `mapped` gives each tensor the alignment that it has in a mapped file, on which a product's last bits depend.
        """
        self.path = os.fspath(path)
        self._entries, self.metadata = read_entries(path, variant, whole)
        files = {id(entry.versions): entry.versions for entry in self._entries.values() if isinstance(entry, Pickled)}
        self.is_pickled = bool(files)
        self._metadata = {module: version for versions in files.values() for module, version in versions.items()}
        """The modules' versions, where `load_state_dict` looks for them."""
        dtypes = {name: entry.dtype for name, entry in self._entries.items() if isinstance(entry, Entry)}
        self._entries |= markers_in_header(self.metadata, dtypes)  # As keys, they go wherever the tensors go.
        self._mapped = mapped
        self._spill = Spill()

    def __getitem__(self, name: str) -> Any:
        value = self._value(name)
        recipe = recipe_of(value)
        if recipe and value.dtype in CODE_DTYPES and isinstance(recipe.source, Stored):
            recipe.source.companions = companions(name, self._by_module, self._value)
        return value

    @cached_property
    def _by_module(self) -> dict[str, list[str]]:
        return by_module(self._entries)

    def _value(self, name: str) -> Any:
        entry = self._entries[name]
        if isinstance(entry, bytes):
            return torch.tensor(list(entry), dtype=torch.uint8, device=CPU)
        if isinstance(entry, Pickled):
            return tree_map_only(torch.Tensor, lambda tensor: self._unpickled(tensor, entry), entry.value)
        source: Source
        if entry.dtype in FORMATS:
            dtype, source = torch.float32, FORMATS[entry.dtype].source(Stored.of([entry.range], torch.int16))
        elif entry.dtype in HALVES:
            half = getattr(torch, HALVES[entry.dtype])
            dtype, source = torch.float32, from_halves(Stored.of([entry.range], half), half)
        else:
            dtype = getattr(torch, entry.dtype)
            source = Stored.of([entry.range], dtype, self._mapped)
        return from_source(source, Layout.row_major(dtype, entry.shape), CPU, self._spill)

    def _unpickled(self, tensor: torch.Tensor, entry: Pickled) -> torch.Tensor:
        if inner_names(tensor):
            return rebuilt(tensor, lambda name: self._unpickled(getattr(tensor, name), entry))
        source = Stored.of([entry.find(tensor)], tensor.dtype, self._mapped)
        return from_source(source, Layout.of(tensor)._replace(offset=0), CPU, self._spill)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.path!r}: {len(self)} tensors>"
