"""Builds a diffusers model as its `from_pretrained` would, which cannot be given lazy tensors itself."""

import inspect
import logging
import re
from typing import Any

import diffusers
import torch

from headrace.errors import CheckpointError, OptionError
from headrace.formats.checkpoint import Checkpoint
from headrace.formats.messages import some
from headrace.integrations import key_mapping, quantization
from headrace.integrations.hub import Repository, read_config
from headrace.runtime.model import loading
from headrace.runtime.model.empty import empty_weights
from headrace.runtime.model.inventory import find_tensors, put
from headrace.runtime.options import NAMES, refuse_unknown

log = logging.getLogger("headrace")


def build(
    repository: Repository, subfolder: str, dtype: torch.dtype | None, arguments: dict[str, Any]
) -> tuple[Any, loading.Match]:
    config = read_config(repository.folder / subfolder / "config.json")
    cls = _model_class(repository, config, arguments.pop("model_class", None))
    quantized = config.pop("quantization_config", None)
    quantization.refuse_unread(quantized, repository.name)
    variant = arguments.pop("variant", None)
    for name in ("config", "trust_remote_code", "use_safetensors", "low_cpu_mem_usage"):
        arguments.pop(name, None)
    accepted = inspect.signature(cls.__init__).parameters
    for name in arguments.keys() - accepted.keys():
        refuse_unknown(name, [*NAMES, *accepted, "revision", "subfolder", "variant"])

    checkpoint = Checkpoint(repository.weights(subfolder, variant), variant, mapped=True)
    state = quantization.packed_state(checkpoint, quantized)
    dtype = dtype or quantization.main_dtype(state)
    before = torch.get_default_dtype()
    try:
        torch.set_default_dtype(dtype)  # As diffusers does, so that constructed buffers come out the same.
        with empty_weights():
            model = cls.from_config(config, **arguments)
    finally:
        torch.set_default_dtype(before)
    model._fix_state_dict_keys_on_load(state)
    state = key_mapping.translate(model, state, checkpoint.path)
    in_fp32 = set(cls._keep_in_fp32_modules or ())
    for name, value in state.items():
        if value.is_floating_point() and value.dtype.itemsize > 1:
            state[name] = value.to(torch.float32 if in_fp32.intersection(name.split(".")) else dtype)

    match = loading.match_state(model, state, strict=False, where=checkpoint.path, versions={})
    if match.missing:
        raise CheckpointError(f"{checkpoint.path} lacks {some(match.missing)}, which {cls.__name__} needs.")
    ignored = cls._keys_to_ignore_on_load_unexpected or ()
    match.unexpected = [key for key in match.unexpected if not any(re.search(pattern, key) for pattern in ignored)]
    if match.unexpected:
        log.warning("%s has no place for %s.", cls.__name__, some(match.unexpected))
    for found in find_tensors({"": model}, match.values, {}):
        if found.value is not found.tensor:
            put(found.tensor, found.slots, found.value)
    match.values = {}
    model.register_to_config(_name_or_path=str(repository.file or repository.name))
    return model.eval(), match


def _model_class(repository: Repository, config: dict[str, Any], chosen: Any) -> Any:
    if chosen is None or chosen is diffusers.AutoModel:
        chosen = config["_class_name"]
    cls = getattr(diffusers, chosen, None) if isinstance(chosen, str) else chosen
    if not (isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin)):
        error = CheckpointError if chosen == config.get("_class_name") else OptionError
        raise error(f"{repository.name}: {chosen!r} is not a model class of diffusers {diffusers.__version__}.")
    return cls
