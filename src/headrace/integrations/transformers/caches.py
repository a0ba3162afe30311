"""What a model's KV cache holds, and for how many tokens it is good."""

import sys
from typing import Any

from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer


def layer_types(cache: Any) -> set[type]:
    return {type(layer) for layer in cache.layers}


def holds_only_attention(cache: Any) -> bool:
    return layer_types(cache) <= {DynamicLayer, DynamicSlidingWindowLayer}


def stable_length(model: Any) -> int:
    """Past this, LongRoPE changes the embedding of every position, so that keys from before are of no use."""
    rope = getattr(_first_layer(model), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else sys.maxsize


def most_positions(model: Any) -> int:
    """Past this, a table of positions ends, and dynamic RoPE depends on the length of a pass."""
    config = _first_layer(model)
    rope = getattr(config, "rope_parameters", None)
    is_endless = rope and rope.get("rope_type") != "dynamic"
    return sys.maxsize if is_endless else getattr(config, "max_position_embeddings", None) or sys.maxsize


def _first_layer(model: Any) -> Any:
    config = model.config.get_text_config(decoder=True)
    return config.per_layer_config[0] if config.is_heterogeneous else config
