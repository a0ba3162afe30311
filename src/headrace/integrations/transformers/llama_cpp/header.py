"""What a file says about its model: the metadata, and which tensors it has."""

import re
from collections.abc import Mapping
from typing import Any

from headrace.errors import CheckpointError

PASS_CONFIG = "Pass config=, with the hub name or folder of the model that the file was made from."
LAYER = re.compile(r"(?:enc\.|dec\.)?blk\.(\d+)\.")


class Header:
    """Keys leave out the architecture that they begin with, and tensors are named without their layer."""

    def __init__(self, metadata: Mapping[str, Any], tensors: Mapping[str, Any], where: str) -> None:
        self.metadata, self.tensors, self.where = metadata, tensors, where
        self.architecture = str(metadata.get("general.architecture"))
        self._names: dict[str, dict[int, str]] = {}
        for name in tensors:
            layer = LAYER.match(name)
            kind = name[layer.end() :] if layer else name
            self._names.setdefault(kind, {})[int(layer[1]) if layer else 0] = name

    def get(self, key: str, default: Any = None) -> Any:
        value = self.metadata.get(f"{self.architecture}.{key}", default)
        return float(f"{value:.7g}") if isinstance(value, float) else value  # As it was before float32 rounded it.

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise CheckpointError(f"{self.where}: its metadata lacks {self.architecture}.{key}. {PASS_CONFIG}")
        return value

    def each_layer(self, key: str) -> list[Any]:
        """A value that is given either once, or for every layer."""
        value = self[key]
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, kind: str, layer: int | None = None) -> bool:
        return kind in self._names and (layer is None or layer in self._names[kind])

    def columns(self, kind: str) -> int | None:
        return self.tensors[next(iter(self._names[kind].values()))].shape[-1] if self.has(kind) else None

    @property
    def layers(self) -> int:
        """The file also counts the layers that only predict further tokens."""
        return int(self["block_count"] - self.get("nextn_predict_layers", 0))

    @property
    def head_dim(self) -> int:
        return int(self.get("attention.key_length") or self["embedding_length"] // self["attention.head_count"])
