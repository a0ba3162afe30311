"""Runs transformers' own loader on lazy tensors. Renames, ties, fp32 exceptions and fused experts are its business."""

import copy
import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from headrace.errors import CheckpointError, HeadraceError, OptionError
from headrace.formats.checkpoint import Checkpoint
from headrace.formats.messages import some
from headrace.integrations import key_mapping, quantization
from headrace.integrations.hub import Repository
from headrace.integrations.transformers import llama_cpp, ranks, unfilled
from headrace.integrations.transformers.llama_cpp import config as gguf_config
from headrace.integrations.transformers.llama_cpp import vocabulary
from headrace.integrations.transformers.llama_cpp.header import PASS_CONFIG, Header
from headrace.quantization.schemes.folding import refuse_other_formats
from headrace.runtime.model.inventory import SMALLEST_WEIGHT
from headrace.runtime.model.loading import Match
from headrace.runtime.options import NAMES, refuse_unknown
from headrace.tensors.lazy import Lazy, is_packed, real

_FOR_THE_LOADER = (
    "attn_implementation",
    "experts_implementation",
    "generation_config",
    "key_mapping",
    "ignore_mismatched_sizes",
    "use_kernels",
    "kernel_config",
    "low_cpu_mem_usage",
    "use_safetensors",
    "weights_only",
)


def build(
    repository: Repository, subfolder: str, dtype: torch.dtype | None, arguments: dict[str, Any]
) -> tuple[Any, Match]:
    chosen, variant = arguments.pop("model_class", None), arguments.pop("variant", None)
    trusted = bool(arguments.pop("trust_remote_code", False))
    passed = {name: arguments.pop(name) for name in _FOR_THE_LOADER if name in arguments}
    split = {name: value for name in ranks.ARGUMENTS if (value := arguments.pop(name, None)) is not None}
    single = repository.checkpoint if repository.file else None
    is_gguf = single is not None and llama_cpp.has_its_names(single)
    given = arguments.pop("config", None)
    from_metadata = is_gguf and given is None
    described = repository.other(given) if isinstance(given, str | os.PathLike) else repository
    config, extra = _config(described, given, subfolder, trusted, arguments, from_metadata)
    if single and is_gguf:
        gguf_config.fit(config, single)
        if chosen is None and config.sub_configs.get("text_config") and _generates(config.text_config):
            config = _text_config(config)
    quantized = quantization.take_from(config)
    by_library = quantization.method_of(quantized) == "bitsandbytes"
    if not by_library:
        quantization.refuse_unread(quantized, repository.name)
    cls = _model_class(described, config, chosen, trusted, generates=is_gguf)
    if cls.config_class is config.sub_configs.get("text_config", NotImplemented):  # A multimodal model's text model.
        config = _text_config(config)
    if by_library:
        passed["device_map"] = {"": "cpu"}  # Without one, transformers moves the weights to a GPU.
    if split:
        passed["distributed_config"] = ranks.config_for(split, cls, config)
    accepted = inspect.signature(cls.__init__).parameters
    for name in extra.keys() - accepted.keys():
        refuse_unknown(name, [*NAMES, *_FOR_THE_LOADER, *accepted, *config.to_dict(), "revision", "subfolder"])
    adds_stops = (
        is_gguf and cls.can_generate() and "generation_config" not in passed and "eos_token_id" not in arguments
    )
    if cls.can_generate() and (repository.folder / subfolder / "generation_config.json").exists():
        with _explained(f"{repository.name}: its generation_config.json cannot be used."):
            saved = transformers.GenerationConfig.from_pretrained(repository.folder / subfolder)
        passed.setdefault("generation_config", saved)

    checkpoint = single or Checkpoint(repository.weights(subfolder, variant), variant, mapped=True)
    state = dict(checkpoint) if by_library else quantization.packed_state(checkpoint, quantized)
    if any(map(is_packed, state.values())) and not is_gguf:
        stated = config.dtype if config.dtype and config.dtype.itemsize > 1 else None
        dtype = dtype or stated or quantization.main_dtype(state)
    absent: list[str] = []
    mismatch = f"{checkpoint.path} does not match {cls.__name__}, or that cannot be built:"
    if single:
        with _explained(mismatch), torch.device("meta"):
            outline = cls(copy.deepcopy(config), **extra)
        state = key_mapping.translate(outline, state, checkpoint.path)
        if is_gguf:
            state |= unfilled.stand_ins(outline, absent := unfilled.beside_the_text_model(outline))
    stand_ins = quantization.stand_in_for_codes(state) if by_library else {}
    # Small vectors are read now, since some models' initialisers write to them in place.
    state = {
        name: real(value) if _is_small_vector(value) or (by_library and value.dim() < 2) else value
        for name, value in state.items()
    }
    with _explained(mismatch), ranks.no_warm_up() if split else nullcontext():
        model, info = cls.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=dtype or "auto",
            output_loading_info=True,
            **{**passed, **extra, "ignore_mismatched_sizes": True},
        )
        unfilled.construct_buffers(model, extra)
    unfilled.remove(model, absent, checkpoint.path)
    if adds_stops:
        vocabulary.add_stop_tokens(model.generation_config, checkpoint.metadata)
    refuse_other_formats(sorted(info["unexpected_keys"]), checkpoint.path)
    new_head = cls.__name__ not in (config.architectures or ()) and chosen is not None
    _check(model, info, checkpoint.path, new_head, passed.get("ignore_mismatched_sizes", False), is_gguf)
    if from_metadata and (unused := sorted(info["unexpected_keys"])):
        raise CheckpointError(f"{checkpoint.path}: {cls.__name__} has no place for {some(unused)}. {PASS_CONFIG}")
    values = quantization.codes_for(model, stand_ins, checkpoint.path)
    model.name_or_path = model.config.name_or_path = repository.name
    return model, Match(values, sorted(info["missing_keys"]), sorted(info["unexpected_keys"]), state)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    """A config that is wrong makes transformers, or a model's own code, fail in any way."""
    try:
        yield
    except (HeadraceError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(f"{what} {error}") from error


def _is_small_vector(value: object) -> bool:
    """Not matrices: those of many small experts are stacked, and together may exceed the budget."""
    return isinstance(value, Lazy) and value.dim() < 2 and value.nbytes < SMALLEST_WEIGHT


def _config(
    repository: Repository, given: Any, subfolder: str, trusted: bool, arguments: dict[str, Any], from_metadata: bool
) -> tuple[Any, Any]:
    """The config with the user's overrides, and the arguments that are not overrides."""
    if isinstance(given, transformers.PreTrainedConfig):
        return copy.deepcopy(given), arguments  # Loading changes it.
    if not isinstance(given, str | os.PathLike | None):
        raise OptionError(f"config= takes a hub name, a folder or a config object, not a {type(given).__name__}.")
    if from_metadata:
        file = repository.checkpoint
        config, unused = gguf_config.make(Header(file.metadata, file, file.path), arguments)
    else:
        path = repository.folder / subfolder if given is None else repository.file or repository.folder
        with _explained(f"{repository.name}: its config cannot be used."):
            config, unused = transformers.AutoConfig.from_pretrained(
                path, trust_remote_code=trusted, return_unused_kwargs=True, **arguments
            )
    return config, {name: value for name, value in unused.items() if name in arguments}


def _generates(config: Any) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def _text_config(config: Any) -> Any:
    """With what the whole model's config says for its parts."""
    text = config.text_config
    text.dtype = text.dtype or config.dtype
    if quantized := getattr(config, "quantization_config", None):
        text.quantization_config = quantized
    return text


def _model_class(repository: Repository, config: Any, chosen: Any, trusted: bool, generates: bool) -> Any:
    if isinstance(chosen, str):
        chosen = getattr(transformers, chosen, chosen)
    if chosen is not None and not hasattr(chosen, "from_pretrained"):
        raise OptionError(f"model_class={chosen!r} is not a model class of transformers.")
    if chosen is not None and issubclass(chosen, transformers.PreTrainedModel):
        return chosen
    named = (config.architectures or [""])[0]
    for auto_name, reference in getattr(config, "auto_map", {}).items() if trusted else ():
        if auto_name == chosen.__name__ if chosen else str(reference).endswith(f".{named}"):
            with _explained(f"{repository.name}: its own code cannot be loaded."):
                return get_class_from_dynamic_module(reference, repository.name, **repository.hub_arguments)
    if chosen is None and hasattr(transformers, named):
        return getattr(transformers, named)
    # No usable name in the config: an Auto class chooses by the model's type.
    generates = (generates and not config.is_encoder_decoder) or named.endswith(("LMHeadModel", "ForCausalLM"))
    auto = chosen or (transformers.AutoModelForCausalLM if generates else transformers.AutoModel)
    if type(config) not in auto._model_mapping:
        raise CheckpointError(
            f"{repository.name}: {auto.__name__} has no class for its {config.model_type!r} config. "
            "Pass model_class=, or trust_remote_code=True if the model brings its own code."
        )
    found = auto._model_mapping[type(config)]
    return found[0] if isinstance(found, tuple) else found


def _check(model: Any, info: dict[str, Any], path: str, new_head: bool, any_shapes: bool, is_gguf: bool) -> None:
    """transformers only warns of weights that it had to make up. Vectors may be missing, as real checkpoints lack some,
    but not from a GGUF file."""
    for name, stored, wanted in () if any_shapes else sorted(info["mismatched_keys"]):
        raise CheckpointError(f"{path}: {name!r} has shape {tuple(stored)}, but the config asks for {tuple(wanted)}.")
    tensors = model.state_dict() if info["missing_keys"] else {}
    missing = [
        name for name in sorted(info["missing_keys"]) if name in tensors and (is_gguf or tensors[name].dim() > 1)
    ]
    in_base = [name for name in missing if name.startswith(model.base_model_prefix + ".") and "pooler" not in name]
    if missing := in_base if new_head else missing:
        raise CheckpointError(
            f"{path} lacks {some(missing)}, which {type(model).__name__} needs. "
            "Check that the config belongs to these weights, or name the right class with model_class=."
        )
