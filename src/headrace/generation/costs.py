"""What a language model needs besides its weights, estimated from its config."""

import sys
from functools import cached_property
from itertools import cycle
from typing import Any

from transformers import DynamicCache

from headrace.integrations.transformers.caches import holds_only_attention, stable_length


def _size(config: Any, name: str) -> int:
    value = getattr(config, name, None) or 0
    return max(value) if isinstance(value, list | tuple) else value


class Costs:
    def __init__(self, model: Any) -> None:
        self._config = model.config.get_text_config(decoder=True)
        self._itemsize, self._device = model.dtype.itemsize, model.device
        self.stable_length = stable_length(model)
        differ = self._config.is_heterogeneous
        self._by_layer = list(self._config.per_layer_config) if differ else [self._config]
        self._hidden, self._heads = self._largest("hidden_size"), self._largest("num_attention_heads") or 1
        is_stack = hasattr(self._config, "num_hidden_layers")  # Otherwise only the model knows its cache.
        cache = DynamicCache(config=model.config if is_stack else None)
        self.has_only_attention = is_stack and holds_only_attention(cache) and not getattr(model, "_is_stateful", False)
        self._windows_and_widths = [
            (getattr(layer, "sliding_window", None) or sys.maxsize, self._width(config))
            for layer, config in zip(cache.layers, cycle(self._by_layer))
            if hasattr(layer, "keys")
        ]

    def _largest(self, name: str) -> int:
        return max(_size(config, name) for config in self._by_layer)

    def _width(self, config: Any) -> int:
        head = _size(config, "head_dim") or self._hidden // self._heads
        return _size(config, "kv_lora_rank") or 2 * head * (_size(config, "num_key_value_heads") or self._heads)

    def cache(self, tokens: int) -> int:
        """The bytes of keys and values in transformers' cache."""
        return sum(min(tokens, window) * width for window, width in self._windows_and_widths) * self._itemsize

    @cached_property
    def per_token(self) -> int:
        """The bytes of activations that are alive at once for each token of a pass, attention scores apart."""
        inner = self._largest("intermediate_size") or 4 * self._hidden
        routed = self._largest("num_experts_per_tok") * (
            self._hidden + (self._largest("moe_intermediate_size") or inner)
        )
        # The chunked scans of recurrent layers keep a square of intermediate values for each head.
        scans = 0 if self.has_only_attention else 64 * self._hidden
        return 4 * (4 * max(inner, routed) + 8 * self._hidden + scans)

    @cached_property
    def per_score(self) -> int:
        """The bytes for each pair of a query and a key. A fused kernel needs only the mask."""
        is_fused = self._config._attn_implementation != "eager" and self._device.type != "mps"
        return 8 if is_fused else 20 * self._heads

    def activations(self, tokens: int, length: int) -> int:
        """Of a pass of that many tokens, in a sequence of that length."""
        return tokens * (self.per_token + length * self.per_score)
