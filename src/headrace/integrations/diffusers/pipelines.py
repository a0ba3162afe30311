"""Builds a diffusers pipeline: we make its models, and its own loader makes the rest."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import diffusers
import torch
import transformers

from headrace.errors import CheckpointError, OptionError
from headrace.integrations.hub import Repository, read_config
from headrace.runtime.model.loading import Match
from headrace.runtime.options import NAMES, refuse_unknown

BuildModel = Callable[[Repository, str, torch.dtype | None, dict[str, Any]], tuple[Any, Match]]

_MODELS = (diffusers.ModelMixin, transformers.PreTrainedModel)
_FOR_THE_LOADER = ("trust_remote_code", "custom_pipeline", "use_safetensors", "low_cpu_mem_usage")


def build(
    repository: Repository,
    subfolder: str,
    dtypes: Mapping[str, torch.dtype | None],
    arguments: dict[str, Any],
    build_model: BuildModel,
) -> tuple[Any, Match]:
    folder = repository.folder / subfolder
    index = read_config(folder / "model_index.json")
    cls = arguments.pop("model_class", None) or diffusers.DiffusionPipeline
    if cls is diffusers.DiffusionPipeline and "custom_pipeline" not in arguments:
        # The base class would ignore the optional components that it is given, and load them itself.
        cls = getattr(diffusers, str(index.get("_class_name")), cls)
    variant = arguments.pop("variant", None)
    models = {name: found for name, entry in index.items() if (found := _model_class(entry))}
    _check(index, cls, models, dtypes, arguments)

    files = {name: arguments.pop(name) for name in models if isinstance(arguments.get(name), str | os.PathLike)}
    wanted = [name for name in models if name not in arguments and name not in files]
    variants = {name: variant for name in wanted if variant and repository.has_variant(f"{subfolder}/{name}", variant)}
    if variant and wanted and not variants:
        raise CheckpointError(f"{repository.name} has no weights of the variant {variant!r}. Leave variant= out.")
    match = Match()
    for name in (*wanted, *files):
        # The oldest pipelines keep their one model in the top folder.
        inner = f"{subfolder}/{name}".strip("/") if (folder / name).is_dir() else subfolder
        options: dict[str, Any] = {"model_class": models[name], "variant": variants.get(name)}
        source, dtype = repository, dtypes.get(name, dtypes.get("default"))
        if name in files:
            source, inner = _replacement(repository, inner, files[name])
            if source.file:  # Its config is the pipeline's, and so is its dtype.
                options["config"] = source.folder / inner
                dtype = dtype or next((each.dtype for each in arguments.values() if isinstance(each, _MODELS)), None)
        arguments[name], found = build_model(source, inner, dtype, options)
        match.include(name, found)
    try:
        pipeline = cls.from_pretrained(str(folder), **arguments)
    except (OSError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{repository.name}: the pipeline cannot be built. {error}") from error
    for name in models.keys() & arguments.keys():  # So would an Auto class, or a custom pipeline.
        if getattr(pipeline, name, arguments[name]) is not arguments[name]:
            setattr(pipeline, name, arguments[name])
    pipeline.register_to_config(_name_or_path=repository.name)
    return pipeline, match


def _replacement(repository: Repository, inner: str, given: str | os.PathLike[str]) -> tuple[Repository, str]:
    other = Repository.open(given, {key: each for key, each in repository.hub_arguments.items() if key != "revision"})
    return (replace(repository, file=other.file), inner) if other.file else (other, "")


def _model_class(entry: Any) -> Any:
    """The class of a component that is a model of diffusers or transformers."""
    if not (isinstance(entry, list) and len(entry) == 2 and all(isinstance(part, str) for part in entry)):
        return None
    library = {"diffusers": diffusers, "transformers": transformers}.get(entry[0])
    cls = getattr(library or getattr(diffusers.pipelines, entry[0], None), entry[1], None)
    is_model = isinstance(cls, type) and issubclass(cls, _MODELS)
    return cls if is_model else None


def _check(
    index: dict[str, Any], cls: Any, models: Mapping[str, Any], dtypes: Mapping[str, Any], arguments: Mapping[str, Any]
) -> None:
    """diffusers only warns of arguments that it does not know, and only after the download."""
    named = getattr(diffusers, str(index.get("_class_name")), None)
    accepted = {name for each in (cls, named) if each for name in inspect.signature(each.__init__).parameters}
    known = {*accepted, *index, *_FOR_THE_LOADER}
    for name in () if "custom_pipeline" in arguments else arguments.keys() - known:
        refuse_unknown(name, [*NAMES, *known, "revision", "variant"])
    for name in dtypes:
        if name != "default" and "." not in name and name not in index and name not in arguments:
            raise OptionError(f"dtype: {name!r} is not a component. This pipeline's models are: {', '.join(models)}.")
