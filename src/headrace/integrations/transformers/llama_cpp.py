"""GGUF files as llama.cpp writes them: its names and layouts become those of a transformers model."""

import math
import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch

from headrace.errors import CheckpointError, HeadraceError

State = dict[str, Any]

# llama.cpp's converter changes each architecture in its own way, so only those whose changes are undone here are read.
_ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "LLAMA"),
    **dict.fromkeys(("t5", "umt5"), "T5"),
    **{name: name.upper().replace("_", "") for name in ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "phi3", "gemma2")},
    "gemma3_text": "GEMMA3",
    "gpt2": "GPT2",
}
_SIZES = {
    "attention.key_length": "head_dim",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_GEMMA_27B = {("gemma2", 46), ("gemma3_text", 62)}
"""Files do not say how Gemma scales its queries. These do it in another way, and are known by their depth."""
_EXPERTS = re.compile(r".*layers\.(\d+)\.\w+\.experts\.(gate_up|down)_proj")


def has_its_names(state: Mapping[str, Any]) -> bool:
    return "token_embd.weight" in state


def translate(model: Any, state: State, where: str) -> State:
    """Tensors that the model has no place for keep their names."""
    config = model.config
    if config.model_type not in _ARCHITECTURES:
        raise CheckpointError(
            f"{where}: GGUF files of the architecture {config.model_type!r} are not read. Use its safetensors files. "
            f"These are read: {', '.join(_ARCHITECTURES)}."
        )
    if not find_spec("gguf"):
        raise HeadraceError("This needs gguf: pip install 'headrace[gguf]'.")
    import gguf

    architecture = _ARCHITECTURES[config.model_type]
    layers = max(config.num_hidden_layers, getattr(config, "num_decoder_layers", 0))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], layers)
    left = {name: value for name, value in state.items() if not name.startswith("rope_")}  # The config gives these.
    found = {}
    for key, own in model.state_dict().items():
        if experts := _EXPERTS.fullmatch(key):
            parts = [f"blk.{experts[1]}.ffn_{part}_exps.weight" for part in experts[2].split("_")]
            if all(part in left for part in parts):
                found[key] = torch.cat([left.pop(part) for part in parts], 1)
            continue
        spellings = (key, f"{model.base_model_prefix}.{key}")
        name = next(filter(None, (names.get_name(each, (".weight", ".bias")) for each in spellings)), "")
        if name in left:
            found[key] = _undo(architecture, config, name, left.pop(name), own.shape)
    left.pop("output.weight", None)  # The model has no head.
    return found | left


def _undo(architecture: str, config: Any, name: str, value: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    kind = name.split(".")[-2]
    if architecture == "LLAMA" and kind in ("attn_q", "attn_k"):  # The two halves of each head were interleaved.
        heads = config.num_attention_heads if kind == "attn_q" else config.num_key_value_heads
        if len(value) % (2 * heads) == 0:
            return value.unflatten(0, (heads, -1, 2)).transpose(1, 2).contiguous().view(value.shape)
    if architecture.startswith("GEMMA") and kind.endswith("norm"):
        return value - 1
    if architecture == "GPT2" and name.startswith("blk.") and value.dim() == 2:
        return value.t()
    return value[None] if shape == (1, *value.shape) else value


def complete_config(config: Any, metadata: Mapping[str, Any], state: Mapping[str, Any], where: str) -> None:
    """A config that transformers makes from a file's metadata leaves out some sizes, and how positions are scaled."""
    architecture = metadata.get("general.architecture")
    for key, name in _SIZES.items():
        if f"{architecture}.{key}" in metadata and hasattr(config, name):
            setattr(config, name, metadata[f"{architecture}.{key}"])
    if hasattr(config, "query_pre_attn_scalar"):
        large = (config.model_type, config.num_hidden_layers) in _GEMMA_27B
        config.query_pre_attn_scalar = config.hidden_size // config.num_attention_heads if large else config.head_dim
    scaling = metadata.get(f"{architecture}.rope.scaling.type", "none")
    known = scaling == "none" or scaling in str(getattr(config, "rope_parameters", ""))
    if known and "rope_freqs.weight" in state:
        found = _scaling_of(state["rope_freqs.weight"].clone(), config.rope_parameters["rope_theta"])
        config.rope_parameters, known = config.rope_parameters | found, bool(found)
    if not known or "rope_factors_long.weight" in state:
        raise CheckpointError(
            f"{where}: its scaling of positions cannot be told to transformers. "
            "Pass config=, with the hub name or folder of the model that the file was made from."
        )


def _scaling_of(divisors: torch.Tensor, theta: float) -> dict[str, Any]:
    """Llama 3's files have a divisor for each frequency. This finds the settings that give them, if any do."""
    factor = round(divisors.max().item(), 4)
    if divisors.min() == divisors.max():
        return {"rope_type": "linear", "factor": factor}
    turns = theta ** -(torch.arange(len(divisors), device=divisors.device) / len(divisors)) / (2 * math.pi)
    low, high = 1.0, 4.0
    for length in (2**power for power in range(4, 21)):
        unscaled = ((length * turns - low) / (high - low)).clamp(0, 1)
        if torch.allclose(1 / divisors, unscaled + (1 - unscaled) / factor, rtol=1e-4):
            bounds = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": length}
            return {"rope_type": "llama3", "factor": factor, **bounds}
    return {}
