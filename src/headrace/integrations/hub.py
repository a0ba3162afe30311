"""Finds a model's files: in a folder, or on the hub, from which only the weights in use are downloaded."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from headrace.errors import CheckpointError
from headrace.formats.locate import shard_names, weight_file_names

HUB_ARGUMENTS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken"]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass
class Repository:
    name: str
    """The hub's name for it, or its folder."""
    folder: Path
    """Where its configs are, and where its weights will be."""
    hub_arguments: dict[str, Any]
    is_remote: bool = False
    file: Path | None = None
    """The file of weights, if the user named one."""

    @classmethod
    def open(cls, source: str | os.PathLike[str], arguments: dict[str, Any]) -> "Repository":
        """Takes the hub's own arguments out of `arguments`."""
        hub_arguments = {name: arguments.pop(name) for name in HUB_ARGUMENTS if name in arguments}
        name = os.fspath(source)
        path = Path(name).expanduser()
        if name and os.path.isdir(path):
            return cls(str(path), path, hub_arguments)
        if os.path.isfile(path):
            file = None if path.name in ("config.json", "model_index.json") else path
            return cls(str(path.parent), path.parent, hub_arguments, file=file)
        if not isinstance(source, str) or not _HUB_NAME.fullmatch(name) or name.endswith((".safetensors", ".gguf")):
            raise CheckpointError(f"{name!r}: there is no such file or folder.")
        repository = cls(name, path, hub_arguments, is_remote=True)
        repository.folder = repository._download(_SMALL_FILES)
        return repository

    def weights(self, subfolder: str, variant: str | None) -> Path:
        """The file or folder that holds one model's weights, which are downloaded if need be."""
        folder = self.folder / subfolder
        for suffix in (".safetensors", ".bin") if self.is_remote and not self.file else ():
            names = [name for name in weight_file_names(variant) if suffix in name]
            first = next((name for name in names if (folder / name).exists()), None)
            wanted = shard_names(folder / first) if first and first.endswith(".json") else [first] if first else names
            if not all((folder / name).exists() for name in wanted):
                self._download([str(PurePosixPath(subfolder, name)) for name in wanted], self.folder.name)
            if any((folder / name).exists() for name in names):
                break
        return self.file or folder

    def choose_file(self, name: str) -> None:
        """Take the weights from this file of the repository, and from its other parts."""
        self.file = self.folder / name
        if self.is_remote:
            self._download([re.sub(r"-\d{5}-of-", "-*-of-", name)], self.folder.name)

    def has_variant(self, subfolder: str, variant: str) -> bool:
        folder = self.weights(subfolder.strip("/"), variant)
        return any((folder / name).exists() for name in weight_file_names(variant))

    def _download(self, patterns: Sequence[str], commit: str | None = None) -> Path:
        from huggingface_hub import errors, snapshot_download

        arguments = {**self.hub_arguments, **({"revision": commit} if commit else {})}
        try:
            return Path(snapshot_download(self.name, allow_patterns=list(patterns), **arguments))
        except errors.GatedRepoError as error:
            raise CheckpointError(f"{self.name} is gated. Accept its terms on the hub, and pass token=.") from error
        except (OSError, errors.HFValidationError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise CheckpointError(
                f"{self.name!r} is not a folder here, and could not be had from the hub: {reason} "
                "Check the name, your connection, and token= if the model is private."
            ) from error


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(
            f"{path} is missing, so the model's class is not known. "
            "Build the model under headrace.empty_weights(), and call headrace.offload(model, checkpoint=...)."
        ) from None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} cannot be read ({error}). Download it again.") from error
    if not isinstance(config, dict):
        raise CheckpointError(f"{path} is not a model's config. Download it again.")
    return config
