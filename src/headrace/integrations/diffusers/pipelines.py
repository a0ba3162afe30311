"""Builds a diffusers pipeline: we make its models, and its own loader makes the rest."""

import inspect
import os
import re
from collections.abc import Mapping
from typing import Any

import diffusers
import torch
import transformers

from headrace.errors import CheckpointError, OptionError
from headrace.integrations.diffusers import components, modular, single_file
from headrace.integrations.diffusers.components import BuildModel, Component
from headrace.integrations.hub import Repository, read_config
from headrace.runtime.model.loading import Match
from headrace.runtime.options import NAMES, refuse_unknown

_FOR_THE_LOADER = ("trust_remote_code", "custom_pipeline", "use_safetensors", "low_cpu_mem_usage")


def build(
    repository: Repository,
    subfolder: str,
    dtypes: Mapping[str, torch.dtype | None],
    arguments: dict[str, Any],
    build_model: BuildModel,
) -> tuple[Any, Match]:
    folder = repository.folder / subfolder
    if modular.is_wanted(folder, arguments.get("model_class")):
        return modular.build(repository, subfolder, dtypes, arguments, build_model)
    index = read_config(folder / "model_index.json")
    cls = _pipeline_class(index, arguments)
    variant = arguments.pop("variant", None)
    models = {name: found for name, entry in index.items() if (found := _model_class(entry))}
    _check(index, cls, arguments)
    components.refuse_unknown_dtypes(dtypes, index | arguments, models)

    wanted: dict[str, Component] = {}
    for name in (name for name in models if name not in arguments or components.is_path(arguments[name])):
        # The oldest pipelines keep their one model in the top folder.
        inner = f"{subfolder}/{name}".strip("/") if (folder / name).is_dir() else subfolder
        wanted[name] = Component(repository, inner, {"model_class": models[name]})
        if name in arguments:
            wanted[name] = wanted[name].replaced_by(arguments.pop(name))
        elif variant and repository.has_variant(f"{subfolder}/{name}", variant):
            wanted[name].options["variant"] = variant
    own = [component for component in wanted.values() if component.repository is repository]
    if variant and own and not any("variant" in component.options for component in own):
        raise CheckpointError(f"{repository.name} has no weights of the variant {variant!r}. Leave variant= out.")
    for name in _models_taken(cls) & arguments.keys():
        if components.is_path(arguments[name]):
            wanted[name] = _added(repository, arguments.pop(name))

    built, match = components.build_all(cls, wanted, arguments, dtypes, build_model)
    arguments |= built
    if isinstance(arguments.get("controlnet"), diffusers.ControlNetUnionModel):
        cls = getattr(diffusers, re.sub("ControlNet(?!Union)", "ControlNetUnion", cls.__name__), cls)
    if "controlnet" in built:
        _check_controlnet(cls, type(built["controlnet"]).__name__)
    pipeline = components.load_pipeline(cls, repository, subfolder, arguments)
    for name in models.keys() & arguments.keys():  # An Auto class or a custom pipeline may have loaded its own.
        if getattr(pipeline, name, arguments[name]) is not arguments[name]:
            setattr(pipeline, name, arguments[name])
    pipeline.register_to_config(_name_or_path=repository.name)
    return pipeline, match


def relative(cls: type, task: str) -> Any:
    """The class that does another task with the same models, such as "Img2Img" or "ControlNet". None if none does."""
    ending = r"(Img2Img|Inpaint)?Pipeline$" if task == "ControlNet" else r"(Combined)?Pipeline$"
    name = re.sub(ending, rf"{task}\g<0>", cls.__name__)
    return getattr(diffusers, name, None) if name != cls.__name__ else None


def _pipeline_class(index: Mapping[str, Any], arguments: dict[str, Any]) -> Any:
    cls = arguments.pop("model_class", None) or diffusers.DiffusionPipeline
    if cls is not diffusers.DiffusionPipeline or "custom_pipeline" in arguments:
        return cls
    # The base class would ignore the optional components that it is given, and load them itself.
    cls = getattr(diffusers, str(index.get("_class_name")), cls)
    if arguments.get("controlnet") is None or "controlnet" in _models_taken(cls):
        return cls
    if not (controlled := relative(cls, "ControlNet")):
        raise OptionError(f"controlnet=: diffusers has no pipeline that adds a ControlNet to {cls.__name__}.")
    return controlled


def _check_controlnet(cls: Any, kind: str) -> None:
    """diffusers only warns of one that was made for another family."""
    parameter = inspect.signature(cls.__init__).parameters.get("controlnet")
    taken = re.findall(r"\w*ControlNet\w*", str(parameter.annotation)) if parameter else []
    if taken and kind not in taken:
        raise CheckpointError(f"controlnet= is a {kind}, but {cls.__name__} takes a {taken[0]}. Use one made for it.")


def _models_taken(cls: Any) -> set[str]:
    """The names of the arguments that are models. An Auto class takes a ControlNet without saying so."""
    if not issubclass(cls, diffusers.DiffusionPipeline) or cls is diffusers.DiffusionPipeline:
        return {"controlnet"}
    parameters = inspect.signature(cls.__init__).parameters
    return {
        name for name in parameters if name.startswith(("controlnet", "transformer", "text_encoder", "image_encoder"))
    }


def _added(repository: Repository, source: str | os.PathLike[str]) -> Component:
    """A model of which the pipeline's repository has no version, and so no config."""
    other = components.open_beside(repository, source)
    if other.file and not (other.folder / "config.json").exists():
        return Component(*single_file.resolve(other.file, other.hub_arguments, "", {}))
    return Component(other, "")


def _model_class(entry: Any) -> Any:
    """The class of a component that is a model of diffusers or transformers."""
    if not (isinstance(entry, list) and len(entry) == 2 and all(isinstance(part, str) for part in entry)):
        return None
    library = {"diffusers": diffusers, "transformers": transformers}.get(entry[0])
    cls = getattr(library or getattr(diffusers.pipelines, entry[0], None), entry[1], None)
    return cls if components.is_model_class(cls) else None


def _check(index: dict[str, Any], cls: Any, arguments: Mapping[str, Any]) -> None:
    """diffusers only warns of arguments that it does not know, and only after the download."""
    named = getattr(diffusers, str(index.get("_class_name")), None)
    accepted = {name for kind in (cls, named) if kind for name in inspect.signature(kind.__init__).parameters}
    known = {*accepted, *index, *_models_taken(cls), *_FOR_THE_LOADER}
    for name in () if "custom_pipeline" in arguments else arguments.keys() - known:
        refuse_unknown(name, [*NAMES, *known, "revision", "variant"])
