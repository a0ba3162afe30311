"""What a model's KV cache holds."""

from typing import Any

from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer


def layer_types(cache: Any) -> set[type]:
    return {type(layer) for layer in cache.layers}


def holds_only_attention(cache: Any) -> bool:
    return layer_types(cache) <= {DynamicLayer, DynamicSlidingWindowLayer}
