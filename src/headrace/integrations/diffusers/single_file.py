"""A diffusion checkpoint in one file has no config. This finds the repository that has it, and what the file holds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from diffusers.loaders import single_file_utils

from headrace.errors import CheckpointError, OptionError
from headrace.formats.checkpoint import Checkpoint
from headrace.integrations import key_mapping
from headrace.integrations.hub import Repository, read_config

_DENOISERS = ("transformer", "unet")
_VAES = ("first_stage_model.", "vae.")
_ENCODERS = ("cond_stage_model.", "conditioner.", "text_encoders.")


def resolve(
    file: Path, hub_arguments: dict[str, Any], subfolder: str, arguments: dict[str, Any]
) -> tuple[Repository, str]:
    """The repository and subfolder to build from. For a whole pipeline, the file is put in `arguments` by component."""
    state = Checkpoint(file)
    config = arguments.pop("config", None)
    if config is None:
        config, subfolder = _usual_config(state, subfolder)
    if not isinstance(config, str | Path):
        raise OptionError(f"config= takes the hub name or the folder of the model that {file} is a version of.")
    repository = Repository.open(config, dict(hub_arguments))
    index = repository.folder / subfolder / "model_index.json"
    if not index.exists():
        return replace(repository, file=file), subfolder

    components = {name: entry[1] for name, entry in read_config(index).items() if isinstance(entry, list) and entry[1:]}
    chosen = arguments.get("model_class")
    named = [name for name, cls in components.items() if cls and cls == getattr(chosen, "__name__", chosen)]
    inside = _inside(state, [name for name, cls in components.items() if cls])
    if named or (len(inside) == 1 and chosen is None):
        return replace(repository, file=file), f"{subfolder}/{(named or inside)[0]}".strip("/")
    for name in inside:
        arguments.setdefault(name, file)
    return repository, subfolder


def _usual_config(state: Checkpoint, subfolder: str) -> tuple[str, str]:
    """diffusers knows many models by their tensors' names, and takes all others for Stable Diffusion 1."""
    try:
        kind = single_file_utils.infer_diffusers_model_type(state)
    except (KeyError, IndexError, ValueError):
        kind = None
    if kind is None or (kind == "v1" and not any("input_blocks." in key for key in state)):
        raise CheckpointError(
            f"{state.path}: there is no config.json beside it, and its tensors are of no known model. Pass config=, "
            "or build the model under headrace.empty_weights() and call headrace.offload(model, checkpoint=...)."
        )
    found = single_file_utils.DIFFUSERS_DEFAULT_PIPELINE_PATHS[kind]
    return found["pretrained_model_name_or_path"], subfolder or found.get("subfolder", "")


def _inside(state: Checkpoint, components: list[str]) -> list[str]:
    """The components whose weights are in the file."""
    prefixes = key_mapping.components_in(state)
    is_vae = any(key.startswith("decoder.") for key in state)
    found = [name for name in components if name == "vae" and (is_vae or set(prefixes) & set(_VAES))]
    if any("diffusion_model" in prefix for prefix in prefixes) or not (found or prefixes):
        found += [name for name in components if name in _DENOISERS][:1]
    slots = sorted(name for name in components if name.startswith("text_encoder"))
    encoders = [prefix for prefix in prefixes if prefix.startswith(_ENCODERS)]
    if len(encoders) == len(slots):
        return found + slots
    # With some left out, the CLIP models come first and the large one last.
    clips = sum("text_encoders." not in prefix or ".clip_" in prefix for prefix in encoders)
    return found + slots[:clips] + (slots[-1:] if len(encoders) > clips else [])
