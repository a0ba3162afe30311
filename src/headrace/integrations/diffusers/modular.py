"""Builds a `ModularPipeline`, whose index says for each component which repository and folder it is in."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch

from headrace.errors import CheckpointError
from headrace.integrations.diffusers import components
from headrace.integrations.diffusers.components import BuildModel, Component
from headrace.integrations.hub import Repository, read_config
from headrace.runtime.model.loading import Match
from headrace.runtime.options import NAMES, refuse_unknown

_FOR_THE_LOADER = ("trust_remote_code", "workflow")


def is_wanted(folder: Path, chosen: Any) -> bool:
    """A folder with both kinds of index gives the ordinary pipeline, unless `model_class` says otherwise."""
    if not (index := folder / "model_index.json").exists():
        return True
    return "Modular" in str(getattr(chosen, "__name__", None) or read_config(index).get("_class_name"))


def build(
    repository: Repository,
    subfolder: str,
    dtypes: Mapping[str, torch.dtype | None],
    arguments: dict[str, Any],
    build_model: BuildModel,
) -> tuple[Any, Match]:
    cls = arguments.pop("model_class", None) or diffusers.ModularPipeline
    variant = arguments.pop("variant", None)
    passed = {name: arguments.pop(name) for name in _FOR_THE_LOADER if name in arguments}
    pipeline = components.load_pipeline(cls, repository, subfolder, passed)
    for name in arguments.keys() - {*pipeline.components, *pipeline.config}:
        refuse_unknown(name, [*NAMES, *pipeline.components, *_FOR_THE_LOADER, "revision", "variant"])

    specs = {name: pipeline.get_component_spec(name) for name in pipeline.pretrained_component_names}
    models = {
        name: spec for name, spec in specs.items() if not spec.type_hint or components.is_model_class(spec.type_hint)
    }
    components.refuse_unknown_dtypes(dtypes, specs, models)
    wanted: dict[str, Component] = {}
    for name, spec in specs.items():
        if name in arguments and not components.is_path(arguments[name]):
            continue
        found = _locate(repository, subfolder, name, spec)
        if name not in models:
            if found:
                arguments[name] = _load_small(found, spec)
        elif name in arguments:
            path = arguments.pop(name)
            wanted[name] = found.replaced_by(path) if found else Component(components.open_beside(repository, path), "")
        elif found:
            wanted[name] = found
            if variant and found.repository.has_variant(found.subfolder, variant):
                found.options["variant"] = variant

    built, match = components.build_all(type(pipeline), wanted, arguments, dtypes, build_model)
    pipeline.update_components(**arguments, **built)
    return pipeline, match


def _locate(repository: Repository, subfolder: str, name: str, spec: Any) -> Component | None:
    """The index of a folder that was copied or downloaded still names the place where it was saved."""
    if not (source := spec.pretrained_model_name_or_path):
        return None
    options = {"model_class": spec.type_hint, "variant": spec.variant}
    here = f"{subfolder}/{spec.subfolder or ''}".strip("/")
    if spec.subfolder == name and (repository.folder / here).is_dir():
        return Component(repository, here, options)
    return Component(components.open_beside(repository, source, spec.revision), spec.subfolder or "", options)


def _load_small(component: Component, spec: Any) -> Any:
    """A tokenizer, scheduler or processor. The pipeline's own `load_components` would only warn of a failure."""
    folder = str(component.repository.folder)
    try:
        return spec.load(pretrained_model_name_or_path=folder, subfolder=component.subfolder, revision=None)
    except ValueError as error:
        raise CheckpointError(f"{component.repository.name}: {error}") from error
