"""Gives the tensors in files of other programs, such as ComfyUI and llama.cpp, the names that a model has for them."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

from torch import nn

from headrace.integrations.transformers import llama_cpp, text_encoders
from headrace.integrations.transformers.llama_cpp import tensors

log = logging.getLogger("headrace")

State = dict[str, Any]

_COMPONENT = re.compile(
    r"(model\.diffusion_model|diffusion_model|first_stage_model|vae|cond_stage_model\.(transformer|model)"
    r"|conditioner\.embedders\.\d\.(transformer|model)|text_encoders\.\w+\.transformer)\."
)
"""Under these, one file holds the parts of a whole pipeline."""


def translate(model: nn.Module, state: State, where: str) -> State:
    """Of the ways to read the names, the one that fills most of the model. Other components' tensors are left out."""
    is_transformers = _is_model_of(model, "transformers", "PreTrainedModel")
    if not (is_transformers or _is_model_of(model, "diffusers", "ModelMixin")):
        return state
    if is_transformers and llama_cpp.has_its_names(state):
        return tensors.translate(model, state, where)
    own = model.state_dict()
    state = {key: value for key, value in state.items() if key != "spiece_model"}  # ComfyUI's copy of the tokenizer.
    if state.keys() <= own.keys() or own.keys() <= state.keys():
        return state
    best, most = state, filled(own, state)
    for reading in _readings(model, state, is_transformers):
        try:
            candidate = reading()
        except Exception as error:  # A converter that is given another format fails in any way.
            log.debug("%s is not in the format of %s: %r", where, reading, error)
            continue
        if (count := filled(own, candidate)) > most:
            best, most = (
                {key: value for key, value in candidate.items() if key in own or not _COMPONENT.match(key)},
                count,
            )
        if most == len(own):
            break
    return best


def filled(own: Mapping[str, Any], state: Mapping[str, Any]) -> int:
    return sum(getattr(state[key], "shape", None) == getattr(own[key], "shape", ()) for key in own if key in state)


def components_in(state: Mapping[str, Any]) -> list[str]:
    return sorted({found[0] for key in state if (found := _COMPONENT.match(key))})


def _is_model_of(model: nn.Module, library: str, base: str) -> bool:
    return library in sys.modules and any(cls.__name__ == base for cls in type(model).__mro__)


def _readings(model: Any, state: State, is_transformers: bool) -> Iterator[Callable[[], State]]:
    prefixes = components_in(state)
    yield from (partial(_under, state, prefix) for prefix in prefixes)
    if is_transformers:
        yield from (partial(_clip, model, state, prefix) for prefix in ("", *prefixes))
        yield from (partial(text_encoders.renamed, model, _under(state, prefix)) for prefix in ("", *prefixes))
    else:
        yield from (partial(_converted, model, state, prefix) for prefix in ("", *prefixes))


def _under(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _converted(model: Any, state: State, prefix: str) -> State:
    from diffusers.loaders import single_file_model

    name = single_file_model._get_single_file_loadable_mapping_class(type(model))
    convert = single_file_model.SINGLE_FILE_LOADABLE_CLASSES[name]["checkpoint_mapping_fn"]
    return dict(convert(checkpoint=_under(state, prefix), config=dict(model.config)))


def _clip(model: Any, state: State, prefix: str) -> State:
    """CLIP's text model has its own names in OpenCLIP, and in transformers may or may not be under `text_model`."""
    if f"{prefix}positional_embedding" in state and find_spec("diffusers"):
        from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

        state = convert_open_clip_checkpoint(model, dict(state), prefix=prefix)
    else:
        state = _under(state, prefix)
    inner = "" if hasattr(model, "text_model") else "text_model."
    return {key.removeprefix(inner): value for key, value in state.items() if not key.endswith("position_ids")}
