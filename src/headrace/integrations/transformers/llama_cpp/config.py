"""A model's config, from the header of its GGUF file alone."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from headrace.errors import CheckpointError
from headrace.formats.messages import quote
from headrace.integrations.transformers.llama_cpp import rope
from headrace.integrations.transformers.llama_cpp.architectures import ARCHITECTURES, Architecture, columns, has, key
from headrace.integrations.transformers.llama_cpp.header import LAYER, PASS_CONFIG, Header


def _largest(name: str, otherwise: str = "") -> Callable[[Header], Any]:
    """Hybrid models have a size for every layer, with 0 where it does not apply."""
    return lambda header: max(header.each_layer(name)) if header.get(name) is not None else header.get(otherwise)


def _token(name: str) -> Callable[[Header], Any]:
    def find(header: Header) -> Any:
        number = header.metadata.get(f"tokenizer.ggml.{name}_token_id")
        return number if number in range(len(header.tensors["token_embd.weight"])) else None

    return find


_WHERE_KNOWN: dict[str, Callable[[Header], Any]] = {
    "vocab_size": lambda header: len(header.tensors["token_embd.weight"]),
    "hidden_size": key("embedding_length"),
    "num_hidden_layers": lambda header: header.layers,
    "num_attention_heads": key("attention.head_count"),
    "num_key_value_heads": _largest("attention.head_count_kv", "attention.head_count"),
    "intermediate_size": _largest("feed_forward_length"),
    "max_position_embeddings": key("context_length", None),
    "rope_parameters": rope.parameters,
    "no_rope_layers": lambda header: [int(turns) for turns in header.get("attention.rope_pattern", ())] or None,
    "sliding_window": lambda header: header.get("attention.sliding_window") or None,
    "rms_norm_eps norm_eps": key("attention.layer_norm_rms_epsilon", None),
    "layer_norm_eps layer_norm_epsilon norm_epsilon": lambda header: (
        header.get("attention.layer_norm_epsilon") or header.get("attention.layer_norm_rms_epsilon")
    ),
    "clip_qkv": key("attention.clamp_kqv", None),
    "attn_logit_softcapping": key("attn_logit_softcapping", None),
    "final_logit_softcapping": key("final_logit_softcapping", None),
    "attention_bias": lambda header: header.has("attn_q.bias") or header.has("attn_qkv.bias"),
    "mlp_bias": has("ffn_down.bias"),
    "num_local_experts num_experts n_routed_experts": key("expert_count", None),
    "num_experts_per_tok top_k_experts": key("expert_used_count", None),
    "moe_intermediate_size": columns("ffn_down_exps.weight"),
    "shared_expert_intermediate_size": columns("ffn_down_shexp.weight"),
}
"""Fields that a config gets if it has them, and if the file tells."""
_ALWAYS: dict[str, Callable[[Header], Any]] = {
    "head_dim": lambda header: header.head_dim,
    "tie_word_embeddings": lambda header: not header.has("output.weight"),
    "bos_token_id": _token("bos"),
    "eos_token_id": _token("eos"),
    "pad_token_id": _token("padding"),
}


def not_read(where: str, name: str) -> CheckpointError:
    names = ", ".join(sorted({architecture.name for architecture in ARCHITECTURES}))
    return CheckpointError(
        f"{where}: GGUF files of the architecture {quote(name)} are not read. Use the model's safetensors files. "
        f"These are read: {names}."
    )


def architecture_of(header: Header) -> Architecture:
    """Needs only the tensors' names, so it can refuse a file before its download."""
    if any(name.startswith("prism.hadamard.") for name in header.metadata):
        raise CheckpointError(f"{header.where}: weights with a Hadamard rotation are not read. Use another file.")
    named = [architecture for architecture in ARCHITECTURES if architecture.name == header.architecture]
    if (found := next((architecture for architecture in named if architecture.when(header)), None)) is None:
        if not named:
            raise not_read(header.where, header.architecture)
        raise CheckpointError(
            f"{header.where}: this is a variant of the architecture {header.architecture!r} that is not read. "
            "Use the model's safetensors files."
        )
    return found


def make(header: Header, overrides: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config, and those of the user's `overrides` that are not its fields."""
    from transformers import CONFIG_MAPPING

    architecture = architecture_of(header)
    if architecture.model_type not in CONFIG_MAPPING:
        raise CheckpointError(f"{header.where}: {architecture.model_type} needs a newer transformers. Upgrade it.")
    if header.get("attention.causal") is False:
        raise CheckpointError(f"{header.where}: its attention is not causal, as in an embedding model. {PASS_CONFIG}")
    cls: Any = CONFIG_MAPPING[architecture.model_type]
    settings = {name: find for names, find in _WHERE_KNOWN.items() for name in names.split() if hasattr(cls, name)}
    try:
        present = {int(layer[1]) for name in header.tensors if (layer := LAYER.match(name))}
        if not 0 < header.layers <= len(present):
            raise ValueError(f"It counts {header.layers:,} layers, and the file has {len(present):,}.")
        own = _ALWAYS | dict(architecture.settings)
        values = {name: value for name in settings.keys() - own.keys() if (value := settings[name](header)) is not None}
        values |= {name: find(header) if callable(find) else copy.copy(find) for name, find in own.items()}
        return cls.from_dict(values, return_unused_kwargs=True, **overrides)  # type: ignore[no-any-return]
    except CheckpointError:
        raise
    except Exception as error:  # The checks of a config's fields raise the base class.
        raise CheckpointError(f"{header.where}: its metadata gives no valid config. {error} {PASS_CONFIG}") from error


def fit(config: Any, tensors: Mapping[str, Any]) -> None:
    """The original model's config, as `config=` gives it, may describe more than its GGUF file holds."""
    text = config.get_text_config() if config.sub_configs else config
    for part in (config, text):
        vars(part).pop("quantization_config", None)
    if text.model_type == "gemma3_text":  # The converter cuts off the rows that no token has.
        text.vocab_size = min(text.vocab_size, len(tensors["token_embd.weight"]))
