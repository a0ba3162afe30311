"""Builds the models of a pipeline, in dtypes that work together.

A pipeline computes in its denoiser's dtype. A VAE keeps its own, and so do text encoders whose output the pipeline
converts. Any other model would be given tensors that it cannot multiply, so it takes the denoiser's.
"""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import diffusers
import torch
import transformers
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution

from headrace.errors import CheckpointError, OptionError
from headrace.formats.checkpoint import Checkpoint
from headrace.integrations import quantization
from headrace.integrations.hub import Repository
from headrace.runtime.model.loading import Match
from headrace.tensors.lazy import is_packed

BuildModel = Callable[[Repository, str, torch.dtype | None, dict[str, Any]], tuple[Any, Match]]

MODELS = (diffusers.ModelMixin, transformers.PreTrainedModel)
_CONVERTS_EMBEDDINGS = re.compile(r"\bprompt_embeds\.to\(.*transformer[._]dtype")


@dataclass
class Component:
    """Where one model of a pipeline is."""

    repository: Repository
    subfolder: str
    options: dict[str, Any] = field(default_factory=dict)

    def replaced_by(self, path: str | os.PathLike[str]) -> "Component":
        """The same kind of model, with other weights. A lone file has no config, so it takes this one's."""
        other = open_beside(self.repository, path)
        options = {"model_class": self.options.get("model_class")}
        if not other.file:
            name = os.path.basename(self.subfolder)  # Of another pipeline, the model of the same name.
            is_pipeline = not (other.folder / "config.json").exists() and (other.folder / name).is_dir()
            return Component(other, name if is_pipeline else "", options)
        config = self.repository.folder / self.subfolder
        return Component(replace(self.repository, file=other.file), self.subfolder, {**options, "config": config})

    def dtype_of_file(self) -> torch.dtype | None:
        """None unless it is a lone file in 16 bits: packed weights have no dtype to compute in."""
        if not self.repository.file:
            return None
        state = quantization.packed_state(Checkpoint(self.repository.file), None)
        dtype = quantization.main_dtype(state)
        return dtype if dtype.itemsize == 2 and not any(map(is_packed, state.values())) else None


def open_beside(repository: Repository, source: str | os.PathLike[str], revision: str | None = None) -> Repository:
    """Another repository, with the same token and cache."""
    return Repository.open(source, {**repository.hub_arguments, "revision": revision})


def load_pipeline(cls: Any, repository: Repository, subfolder: str, arguments: Mapping[str, Any]) -> Any:
    try:
        return cls.from_pretrained(str(repository.folder / subfolder), **arguments)
    except (OSError, ValueError, AttributeError) as error:
        raise CheckpointError(f"{repository.name}: the pipeline cannot be built. {error}") from error


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_model_class(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, MODELS)


def is_denoiser(name: str) -> bool:
    return name.startswith(("transformer", "unet"))


def denoisers_of(pipeline: Any) -> dict[str, Any]:
    return {name: part for name, part in sorted(pipeline.components.items()) if is_denoiser(name) and part is not None}


def _is_text_encoder(name: str) -> bool:
    return name.startswith("text_encoder")


def refuse_unknown_dtypes(dtypes: Mapping[str, Any], names: Mapping[str, Any], models: Mapping[str, Any]) -> None:
    for name in dtypes:
        if name != "default" and "." not in name and name not in names:
            raise OptionError(f"dtype: {name!r} is not a component. This pipeline's models are: {', '.join(models)}.")


def build_all(
    pipeline_class: type,
    wanted: Mapping[str, Component],
    arguments: Mapping[str, Any],
    dtypes: Mapping[str, torch.dtype | None],
    build_model: BuildModel,
) -> tuple[dict[str, Any], Match]:
    """The `wanted` models. `arguments` has those that the user has built already."""
    given = {name: value for name, value in arguments.items() if isinstance(value, MODELS)}
    models, match = dict(given), Match()
    asked = {name: dtypes.get(name, dtypes.get("default")) for name in wanted}
    asked |= {name: dtypes.get(name) for name in given}

    def dtype_of(name: str, unless_asked: torch.dtype | None = None) -> torch.dtype:
        """Builds the model if need be."""
        if name not in models:
            component = wanted[name]
            dtype = asked[name] or unless_asked or component.dtype_of_file()
            models[name], found = build_model(component.repository, component.subfolder, dtype, dict(component.options))
            match.include(name, found)
        return asked[name] or models[name].dtype

    def has_a_dtype(name: str) -> bool:
        return name in given or name in in_folders or wanted[name].dtype_of_file() is not None

    converts = _converts_embeddings(pipeline_class)
    denoisers, encoders = (sorted(filter(kind, asked)) for kind in (is_denoiser, _is_text_encoder))
    in_folders = {name for name, component in wanted.items() if not component.repository.file}
    # Whose dtype the rest take: what the user has fixed, then what the denoiser is stored in.
    leaders = [
        *(name for name in denoisers if asked[name] or name in given),
        *(name for name in encoders if name in given and not converts),
        *(name for name in denoisers if name in wanted and wanted[name].dtype_of_file()),
        *(name for name in denoisers if name in in_folders),
        *(name for name in encoders if has_a_dtype(name)),
        *denoisers,
    ]
    common = dtype_of(leaders[0]) if denoisers else None
    for name in asked:
        is_vae = name.endswith("vae")
        keeps_its_own = is_vae or (converts and name in encoders and has_a_dtype(name))
        dtype = dtype_of(name, None if keeps_its_own else common)
        if is_vae and common not in (None, dtype):
            _cast_inputs_and_latents(models[name])
    return {name: models[name] for name in wanted}, match


def _converts_embeddings(pipeline_class: type) -> bool:
    """Only a pipeline's code tells. Where that is not to be had, one dtype for all is the safe answer."""
    try:
        return bool(_CONVERTS_EMBEDDINGS.search(inspect.getsource(pipeline_class.__call__)))
    except (OSError, TypeError):
        return False


def _cast_inputs_and_latents(vae: Any) -> None:
    """Most pipelines give the VAE tensors in the denoiser's dtype. For those that convert them, this does nothing."""
    for method in ("encode", "decode"):
        if hasattr(vae, method) and method not in vars(vae):
            setattr(vae, method, partial(_call_converting, vae, method))


def _call_converting(vae: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    call = partial(getattr(type(vae), method), vae)
    if not (args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point()) or args[0].dtype == vae.dtype:
        return call(*args, **kwargs)
    result = call(args[0].to(vae.dtype), *args[1:], **kwargs)
    return _converted(result, args[0].dtype) if method == "encode" else result


def _converted(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, DiagonalGaussianDistribution):
        return DiagonalGaussianDistribution(value.parameters.to(dtype), value.deterministic)
    if isinstance(value, dict):
        return type(value)(**{name: _converted(part, dtype) for name, part in value.items()})
    if isinstance(value, tuple):
        return tuple(_converted(part, dtype) for part in value)
    return value.to(dtype) if isinstance(value, torch.Tensor) else value
