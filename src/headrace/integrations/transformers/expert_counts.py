"""How many experts a config has. Each family of models has its own word for that."""

from collections.abc import Sequence
from typing import Any

_IN_A_LAYER = ("num_local_experts", "n_routed_experts", "num_routed_experts", "num_experts", "moe_num_experts")
_FOR_A_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts", "num_activated_experts")


def in_a_layer(config: Any) -> int:
    """0 if the config does not tell."""
    return _first_count(config, _IN_A_LAYER)


def for_a_token(config: Any) -> int:
    return _first_count(config, _FOR_A_TOKEN)


def _first_count(config: Any, keys: Sequence[str]) -> int:
    return next((value for key in keys if isinstance(value := getattr(config, key, None), int) and value), 0)
