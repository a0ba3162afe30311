"""Finds a model's files: in a folder, or on the hub, from which only the weights in use are downloaded."""

import glob
import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from headrace.errors import CheckpointError
from headrace.formats import gguf
from headrace.formats.checkpoint import Checkpoint
from headrace.formats.locate import choose_gguf, gguf_models, shard_names, weight_file_names
from headrace.integrations import sources
from headrace.integrations.remote import RemoteFile, UnreachableError, first_line
from headrace.integrations.transformers import llama_cpp
from headrace.integrations.transformers.llama_cpp.config import architecture_of
from headrace.integrations.transformers.llama_cpp.header import Header
from headrace.tensors.file import Entry

HUB_ARGUMENTS = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_INDEXES = ("model_index.json", "modular_model_index.json")
# Every repository has a .gitattributes, so one with only GGUF files gets its folder too.
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken", ".gitattributes"]


class _NotCachedError(CheckpointError):
    """The hub cannot be reached, and the cache has only some of the files that were asked for."""

    folder: Path


@dataclass
class Repository:
    name: str
    """The hub's name for it, or its folder."""
    folder: Path
    """Where its configs are, and where its weights will be."""
    hub_arguments: dict[str, Any]
    is_remote: bool = False
    file: Path | None = None
    """The file of weights, if the user named one or there is only one GGUF model."""
    remote_files: dict[str, RemoteFile] = field(default_factory=dict)
    """The parts that `remote_header` has read."""

    @classmethod
    def open(cls, source: str | os.PathLike[str], arguments: dict[str, Any], fetch: bool = True) -> "Repository":
        """Takes the hub's own arguments out of `arguments`. `fetch` downloads the file that a tag names."""
        hub_arguments = {name: arguments.pop(name) for name in HUB_ARGUMENTS if name in arguments}
        name = os.fspath(source)
        path = Path(os.path.expanduser(name))
        if name and os.path.isdir(path):
            return cls(str(path), path, hub_arguments)
        if os.path.isfile(path):
            file = None if path.name in ("config.json", *_INDEXES) else path
            return cls(str(path.parent), path.parent, hub_arguments, file=file)
        if tagged := sources.split_tag(source):
            repository = cls.open(tagged[0], hub_arguments, fetch)
            repository.choose_gguf(arguments.get("subfolder") or "", tagged[1])
            if fetch:
                repository.fetch_file()
            return repository
        sources.refuse_absent(source)
        repository = cls(name, path, hub_arguments, is_remote=True)
        try:
            repository.folder = repository._download(_SMALL_FILES)
        except _NotCachedError as error:  # transformers fetches only the few that it reads.
            repository.folder = error.folder
        return repository

    @property
    def arguments_for_others(self) -> dict[str, Any]:
        """The hub's arguments for a second repository. A revision is this one's, unless this one is a folder."""
        return {name: value for name, value in self.hub_arguments.items() if name != "revision" or not self.is_remote}

    def other(self, source: str | os.PathLike[str]) -> "Repository":
        return Repository.open(source, self.arguments_for_others)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """Of `file`. A header with a vocabulary takes a while to read, so it is read once."""
        assert self.file
        return Checkpoint(self.file, mapped=True)

    def weights(self, subfolder: str, variant: str | None) -> Path:
        """The file or folder that holds one model's weights, which are downloaded if need be."""
        folder, missing = self.folder / subfolder, None
        for suffix in (".safetensors", ".bin") if self.is_remote and not self.file else ():
            names = [name for name in weight_file_names(variant) if suffix in name]
            first = next((name for name in names if (folder / name).exists()), None)
            wanted = shard_names(folder / first) if first and first.endswith(".json") else [first] if first else names
            try:
                if not all((folder / name).exists() for name in wanted):
                    self._download([str(PurePosixPath(subfolder, name)) for name in wanted], self.folder.name)
            except _NotCachedError as error:
                missing = missing or error
                continue
            if any((folder / name).exists() for name in names):
                return folder
        if missing:
            raise missing
        return self.file or folder

    def choose_gguf(self, subfolder: str, tag: str = "") -> None:
        """Takes the weights from the GGUF model with this tag. Without a tag, only if there are no usual weights."""
        folder, usual = self.folder / subfolder, weight_file_names()
        if not tag and (pipeline_index(folder) or any((folder / name).exists() for name in usual)):
            return
        listed, where = self._list()
        inside = PurePosixPath(subfolder)
        names = [str(path.relative_to(inside)) for path in map(PurePosixPath, listed) if path.is_relative_to(inside)]
        models = gguf_models(names)
        if tag or (models and not any(name in usual or re.fullmatch(r"[^/]*\.safetensors", name) for name in names)):
            try:
                self.file = folder / choose_gguf(models, tag, self.name)
            except CheckpointError as error:
                raise CheckpointError(f"{error}{where}") from None

    def _list(self) -> tuple[list[str], str]:
        """The names of the files, and a remark if those are only the ones in the cache."""
        from huggingface_hub import list_repo_files

        if self.is_remote and not self.hub_arguments.get("local_files_only"):
            with suppress(Exception):  # The errors of the hub's HTTP library have no base in common with its own.
                return list_repo_files(self.name, revision=self.folder.name, token=self.hub_arguments.get("token")), ""
        names = [name for pattern in ("*", "*/*") for name in glob.glob(pattern, root_dir=self.folder)]
        remark = " The hub was not reached, so only the files in the cache count." if self.is_remote else ""
        return [Path(name).as_posix() for name in names], remark

    @property
    def _parts(self) -> list[str]:
        return gguf.parts_of(self.file.relative_to(self.folder).as_posix()) if self.file else []

    @property
    def lacks_file(self) -> bool:
        return self.is_remote and not all((self.folder / name).exists() for name in self._parts)

    def fetch_file(self) -> None:
        """Downloads `file` and its other parts, unless their headers show that they would be refused."""
        if self.lacks_file:
            with suppress(UnreachableError):  # The download has the better words for that.
                entries, metadata = self.remote_header
                if llama_cpp.has_its_names(entries):
                    architecture_of(Header(metadata, entries, f"{self.name}/{self._parts[0]}"))
        if self.lacks_file or (self.is_remote and self.file and self.hub_arguments.get("force_download")):
            self._download([glob.escape(name) for name in self._parts], self.folder.name)
        if self.lacks_file:
            raise CheckpointError(f"{self.name}: there is no {self._parts[0]}, or not all of its parts.")

    @cached_property
    def remote_header(self) -> tuple[dict[str, Entry], dict[str, Any]]:
        """Of the GGUF `file` on the hub, with no download. The entries' ranges are in `RemoteFile`s."""

        def read(name: str) -> tuple[dict[str, Entry], dict[str, Any]]:
            self.remote_files[name] = file = RemoteFile(
                self.name, name, self.folder.name, self.hub_arguments.get("token")
            )
            return gguf.read_part(file)

        try:
            if self.hub_arguments.get("local_files_only"):
                raise OSError("local_files_only is set, and the file is not in the cache.")
            with ThreadPoolExecutor(8) as pool:
                return gguf.merged(list(pool.map(read, self._parts)))
        except CheckpointError:
            raise
        except Exception as error:
            raise UnreachableError(self.name, error) from error

    def gguf_metadata(self) -> dict[str, Any]:
        """Empty unless the weights are in GGUF. They need not have been downloaded."""
        metadata = self.remote_header[1] if self.lacks_file else self.checkpoint.metadata if self.file else {}
        return metadata if "general.architecture" in metadata else {}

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
        except Exception as error:  # The errors of the hub's HTTP library have no base in common with its own.
            if cached := getattr(error, "snapshot_path", None):
                incomplete = _NotCachedError(f"{self.name} has not been downloaded in full. {first_line(error)}")
                incomplete.folder = Path(cached)
                raise incomplete from error
            raise CheckpointError(
                f"{self.name!r} is not a folder here, and could not be had from the hub: {first_line(error)} "
                "Check the name, your connection, and token= if the model is private."
            ) from error


def pipeline_index(folder: Path) -> Path | None:
    """The file that lists the components, if this is a diffusers pipeline's folder."""
    return next((folder / name for name in _INDEXES if (folder / name).exists()), None)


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
