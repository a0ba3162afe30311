"""Builds the model or pipeline that a repository's config names, with lazy tensors for weights."""

import os
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from headrace.errors import HeadraceError, OptionError
from headrace.formats.opened import Checkpoint
from headrace.integrations import ranks
from headrace.integrations.hub import Repository, read_config
from headrace.integrations.transformers import llama_cpp
from headrace.runtime.model.loading import Match
from headrace.runtime.options import OF_ACCELERATE, Options, refuse_unknown


@dataclass
class Loaded:
    model: Any
    options: Options
    """What is left of the options for the engine."""
    match: Match


def load(source: str | os.PathLike[str], options: Options, arguments: dict[str, Any]) -> Loaded:
    for name in arguments.keys() & OF_ACCELERATE:
        refuse_unknown(name, ())
    repository, subfolder = resolve(source, arguments)
    if (repository.folder / subfolder / "model_index.json").exists() and not repository.file:
        _refuse_to_split(repository, arguments)
        given = {name for name, value in arguments.items() if isinstance(value, torch.nn.Module)}
        model, match = _module("diffusers", "pipelines").build(
            repository, subfolder, options.dtype, arguments, _build_model
        )
        # The builders have applied the dtypes of whole models, sparing what a model keeps in fp32.
        left = {name: dtype for name, dtype in options.dtype.items() if "." in name or name in given}
    else:
        model, match = _build_model(repository, subfolder, options.dtype.get("default"), arguments)
        left = {name: dtype for name, dtype in options.dtype.items() if name != "default"}
    return Loaded(model, replace(options, dtype=left), match)


def resolve(source: str | os.PathLike[str], arguments: dict[str, Any], fetch: bool = True) -> tuple[Repository, str]:
    """The repository and the folder in it that describe `source`. Takes the arguments that it uses out."""
    _require("transformers")
    repository = Repository.open(source, arguments)
    subfolder = arguments.pop("subfolder", None) or ""
    if gguf_file := arguments.pop("gguf_file", None):
        if repository.is_remote and not fetch:
            raise OptionError("A GGUF file on the hub cannot be planned. Download it, and name the file.")
        repository.choose_file(os.path.join(subfolder, gguf_file))
    if repository.file and _is_single_file(repository.file, repository.hub_arguments, subfolder, arguments):
        single_file = _module("diffusers", "single_file")
        return single_file.resolve(repository.file, repository.hub_arguments, subfolder, arguments)
    return repository, subfolder


def _is_single_file(file: Path, hub_arguments: dict[str, Any], subfolder: str, arguments: dict[str, Any]) -> bool:
    """Whether it is a diffusion model's, and its config is elsewhere."""
    config = arguments.get("config")
    if not isinstance(config, str | Path | None) or not find_spec("diffusers"):
        return False
    if config is None:
        return not (file.parent / subfolder / "config.json").exists() and not llama_cpp.has_its_names(Checkpoint(file))
    folder = Repository.open(config, dict(hub_arguments)).folder / subfolder
    return (folder / "model_index.json").exists() or _library_of(read_config(folder / "config.json")) == "diffusers"


def _library_of(config: dict[str, Any]) -> str:
    return "diffusers" if "_class_name" in config and "model_type" not in config else "transformers"


def _build_model(
    repository: Repository, subfolder: str, dtype: torch.dtype | None, arguments: dict[str, Any]
) -> tuple[Any, Match]:
    path = repository.folder / subfolder / "config.json"
    elsewhere = "config" in arguments or (repository.file and llama_cpp.has_its_names(Checkpoint(repository.file)))
    library = _library_of({} if elsewhere and not path.exists() else read_config(path))
    if library != "transformers":
        _refuse_to_split(repository, arguments)
    return _module(library, "models").build(repository, subfolder, dtype, arguments)


def _refuse_to_split(repository: Repository, arguments: dict[str, Any]) -> None:
    if arguments.keys() & ranks.ARGUMENTS:
        raise OptionError(f"{repository.name} cannot be split between ranks: only transformers models can.")


def _module(library: str, module: str) -> Any:
    _require(library)
    return import_module(f"headrace.integrations.{library}.{module}")


def _require(library: str) -> None:
    if not find_spec(library):
        raise HeadraceError(f"This needs {library}: pip install 'headrace[{library}]'.")
