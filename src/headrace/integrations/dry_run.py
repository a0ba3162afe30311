"""A model as its configs and headers describe it. For one on the hub, no weights are downloaded.

Its files are stood in for by sparse ones, with the real header and a hole for the rest, which load as any others do.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from headrace.backends import disk
from headrace.errors import CheckpointError, HeadraceError
from headrace.integrations import pretrained, quantization
from headrace.integrations.hub import HUB_ARGUMENTS, Repository, pipeline_index, read_config
from headrace.integrations.remote import UnreachableError
from headrace.integrations.transformers import expert_counts
from headrace.runtime.options import Options

_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".msgpack")


@contextmanager
def load(
    source: str | os.PathLike[str], options: Options, arguments: dict[str, Any]
) -> Iterator[tuple[pretrained.Loaded, Path | None]]:
    """A model that is only good for planning, and the folder that its weights would go to if they are not here."""
    with tempfile.TemporaryDirectory(prefix="headrace-", ignore_cleanup_errors=True) as temporary:
        stand_ins = _StandIns(Path(temporary))
        try:
            source, arguments = stand_ins.replace_sources(source, arguments)
            loaded = pretrained.load(source, options, arguments)
        except HeadraceError as error:
            error.args = (stand_ins.with_real_names(str(error)),)
            raise
        yield loaded, stand_ins.download_folder


@dataclass
class _StandIns:
    """A local folder for each repository on the hub that loading would take weights from."""

    root: Path
    made: list["_SparseRepository"] = field(default_factory=list)
    download_folder: Path | None = None

    def replace_sources(
        self, source: str | os.PathLike[str], arguments: dict[str, Any]
    ) -> tuple[str | os.PathLike[str], dict[str, Any]]:
        found, _ = pretrained.find(source, rest := dict(arguments), fetch=False)
        if found.lacks_file:
            source, arguments = self._local(found), {**rest, **found.arguments_for_others}
        repository, subfolder = pretrained.resolve(source, rest := dict(arguments))
        hub_arguments = {name: arguments[name] for name in HUB_ARGUMENTS if name in arguments}
        if repository.file:  # It holds all the weights.
            return source, arguments

        for_others = {key: value for key, value in hub_arguments.items() if key != "revision"}
        for name in {*_components(repository.folder / subfolder), "controlnet"}:
            if isinstance(given := rest.get(name), str):
                rest[name] = self._local(Repository.open(given, dict(for_others), fetch=False))
        folder = self._local(repository, subfolder, rest.get("variant"), rest)
        return folder, {**rest, **for_others, "subfolder": subfolder}

    def _local(
        self, repository: Repository, subfolder: str = "", variant: str | None = None, replaced: Container[str] = ()
    ) -> Path:
        if not repository.is_remote or (repository.file and not repository.lacks_file):
            return repository.file or repository.folder
        folder = self.root / str(len(self.made)) / repository.folder.name  # That name is the commit's.
        self.made.append(sparse := _SparseRepository(repository.name, folder, repository.hub_arguments, is_remote=True))
        shutil.copytree(repository.folder, folder, copy_function=sparse.link)
        if repository.file:
            sparse.stand_in_for_gguf(repository)
        else:
            sparse.fill(subfolder, variant, replaced)
            if sparse.unlinked and not sparse.has_holes:  # The cache has all that is needed.
                folder = sparse.folder = repository.folder
            else:
                sparse.stand_in_for_unlinked()
        if sparse.has_holes:
            self.download_folder = repository.folder.parents[2]
        return folder / repository.file.relative_to(repository.folder) if repository.file else folder

    def with_real_names(self, message: str) -> str:
        for sparse in self.made:
            message = message.replace(str(sparse.folder), sparse.name)
        return message


def _components(folder: Path) -> list[str]:
    """Those of a pipeline's that may be models, which is none if this is no pipeline."""
    index = read_config(path) if (path := pipeline_index(folder)) else {}
    return [name for name, entry in index.items() if isinstance(entry, list)]


@dataclass
class _SparseRepository(Repository):
    """A local copy of a repository, in which downloading a file of weights writes only its header."""

    has_holes: bool = False
    unlinked: dict[str, str] = field(default_factory=dict)
    """By name, the path of each file of weights that is in the cache, and only an empty file here."""

    def link(self, source: str, target: str) -> None:
        """Windows allows symbolic links to few users, and hard links only within a drive."""
        for link in (os.link, os.symlink):
            with suppress(OSError):
                return link(os.path.realpath(source), target)
        if Path(source).suffix in _WEIGHTS:
            self.unlinked[Path(target).relative_to(self.folder).as_posix()] = source
            Path(target).touch()
        else:
            shutil.copyfile(source, target)

    def stand_in_for_unlinked(self) -> None:
        for name, source in self.unlinked.items():
            if name.endswith(".bin"):  # A pickle has no header of its own.
                shutil.copyfile(source, self.folder / name)
        self._download([name for name in self.unlinked if name.endswith(".safetensors")])

    def _lacks(self, name: str) -> bool:
        return not (path := self.folder / name).exists() or not path.stat().st_size

    def fill(self, subfolder: str, variant: str | None, replaced: Container[str]) -> None:
        top = self.folder / subfolder
        for part in [component for component in _components(top) if (top / component / "config.json").exists()] or [""]:
            inner = f"{subfolder}/{part}".strip("/")
            if part not in replaced and not (variant and self.has_variant(inner, variant)):
                self.weights(inner, None)

    def stand_in_for_gguf(self, repository: Repository) -> None:
        entries, _ = repository.remote_header
        try:
            for name, entry in entries.items():
                if name.startswith("rope_"):  # The config is made from their values.
                    entry.range.file.read(entry.range.offset, entry.range.nbytes)
        except Exception as error:
            raise UnreachableError(self.name, error) from error
        for name, file in repository.remote_files.items():
            if self._lacks(name):  # Else it is a link to a part that has been downloaded.
                file.write_stand_in(self.folder / name)
        self.has_holes = True

    @cached_property
    def _names(self) -> list[str]:
        from huggingface_hub import list_repo_files

        return list_repo_files(self.name, revision=self.folder.name, token=self.hub_arguments.get("token"))

    def _download(self, patterns: Sequence[str], commit: str | None = None) -> Path:
        if self.hub_arguments.get("local_files_only"):
            return self.folder
        try:
            names = [name for name in patterns if name in self._names and self._lacks(name)]
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(self._stand_in, names))
        except HeadraceError:
            raise
        except Exception as error:  # The errors of the hub's HTTP library have no base in common with its own.
            raise UnreachableError(self.name, error) from error
        return self.folder

    def _stand_in(self, name: str) -> None:
        from huggingface_hub import parse_safetensors_file_metadata

        path = self.folder / name
        config = read_config(beside) if (beside := path.with_name("config.json")).exists() else {}
        if path.suffix != ".safetensors":
            raise CheckpointError(f"{self.name}: {name} has no header that can be fetched alone. Download it first.")
        if quantization.method_of(config.get("quantization_config")) == "bitsandbytes":
            raise CheckpointError(f"{self.name}: bitsandbytes keeps shapes in its tensors' data. Download it first.")
        quantization.refuse_unread(config.get("quantization_config"), self.name)
        token = self.hub_arguments.get("token")
        found = parse_safetensors_file_metadata(self.name, name, revision=self.folder.name, token=token)
        entries = {
            key: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": tensor.data_offsets}
            for key, tensor in found.tensors.items()
        }
        header = json.dumps({"__metadata__": found.metadata, **entries}, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        hole = max((tensor.data_offsets[1] for tensor in found.tensors.values()), default=0)
        disk.write_sparse(path, len(header).to_bytes(8, "little") + header, hole)
        if config.get("tie_word_embeddings") is False and (head := found.tensors.get("lm_head.weight")):
            # Some models, such as T5, are tied whenever the head equals the embedding, and one hole equals another.
            with open(path, "r+b") as file:
                file.seek(8 + len(header) + head.data_offsets[0])
                file.write(b"\x3c" * 4)
        self.has_holes = True


def expert_shares(roots: Mapping[str, nn.Module]) -> dict[str, float]:
    """By component, the share of a layer's experts that a token uses, where its config tells."""
    shares = {}
    for name, root in roots.items():
        config: Any = getattr(root, "config", None)
        config = config.get_text_config() if hasattr(config, "get_text_config") else config
        picked, count = expert_counts.for_a_token(config), expert_counts.in_a_layer(config)
        if picked and count:
            shares[name] = min(picked / count, 1.0)
    return shares
