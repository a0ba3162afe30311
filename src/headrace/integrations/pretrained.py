"""Builds the model or pipeline that a repository's config names, with lazy tensors for weights."""

import os
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from headrace.errors import HeadraceError, OptionError
from headrace.integrations.hub import Repository, pipeline_index, read_config
from headrace.integrations.transformers import llama_cpp, ranks
from headrace.integrations.transformers.llama_cpp import tensors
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
    if pipeline_index(repository.folder / subfolder) and not repository.file:
        _refuse_to_split(repository, arguments)
        given = {name for name, value in arguments.items() if isinstance(value, torch.nn.Module)}
        model, match = _module("diffusers", "pipelines").build(
            repository, subfolder, options.dtype, arguments, _build_model
        )
        # The builders have applied the dtypes of whole models, sparing what a model keeps in fp32.
        left = {name: dtype for name, dtype in options.dtype.items() if "." in name or name in given}
    else:
        dtype = options.dtype.get("default")
        if dtype is None and repository.file and llama_cpp.has_its_names(repository.checkpoint):
            dtype = tensors.usual_dtype(repository.checkpoint, options.device)
        model, match = _build_model(repository, subfolder, dtype, arguments)
        left = {name: dtype for name, dtype in options.dtype.items() if name != "default"}
    return Loaded(model, replace(options, dtype=left), match)


def find(source: str | os.PathLike[str], arguments: dict[str, Any], fetch: bool = True) -> tuple[Repository, str]:
    """The repository that has the weights, and the folder in it. Takes the arguments that it uses out.

    `fetch` downloads the weights if they are one file that is named, or a GGUF model.
    """
    _require("transformers")
    repository = Repository.open(source, arguments, fetch=False)
    subfolder = arguments.pop("subfolder", None) or ""
    if gguf_file := arguments.pop("gguf_file", None):
        repository.file = repository.folder / subfolder / gguf_file
    elif not repository.file and not arguments.get("variant"):
        repository.choose_gguf(subfolder)
    if fetch:
        repository.fetch_file()
    return repository, subfolder


def resolve(source: str | os.PathLike[str], arguments: dict[str, Any]) -> tuple[Repository, str]:
    """As `find`, but for a diffusion model in one file, the repository that describes it."""
    repository, subfolder = find(source, arguments)
    if repository.file and _is_single_file(repository, repository.file, subfolder, arguments.get("config")):
        single_file = _module("diffusers", "single_file")
        return single_file.resolve(repository.file, repository.arguments_for_others, subfolder, arguments)  # type: ignore[no-any-return]
    return repository, subfolder


def _is_single_file(repository: Repository, file: Path, subfolder: str, config: Any) -> bool:
    """Whether it is a diffusion model's, and its config is elsewhere."""
    if not isinstance(config, str | Path | None) or not find_spec("diffusers"):
        return False
    if config is None:
        beside = any((folder / subfolder / "config.json").exists() for folder in (file.parent, repository.folder))
        return not beside and not llama_cpp.has_its_names(repository.checkpoint)
    folder = repository.other(config).folder / subfolder
    path = folder / "config.json"
    return bool(pipeline_index(folder)) or (path.exists() and _library_of(read_config(path)) == "diffusers")


def _library_of(config: dict[str, Any]) -> str:
    return "diffusers" if "_class_name" in config and "model_type" not in config else "transformers"


def _build_model(
    repository: Repository, subfolder: str, dtype: torch.dtype | None, arguments: dict[str, Any]
) -> tuple[Any, Match]:
    path = repository.folder / subfolder / "config.json"
    elsewhere = "config" in arguments or (repository.file and llama_cpp.has_its_names(repository.checkpoint))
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
