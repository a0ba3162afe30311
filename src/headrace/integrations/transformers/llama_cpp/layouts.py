"""Undoes what llama.cpp's converter does to tensors. Matrices only go through views and `cat`, so nothing is read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Undo = Callable[[Tensor, Any], Tensor]
"""From a file's tensor and the model's config, the model's tensor."""


def _regrouped(value: Tensor, dim: int, outer: int, sizes: tuple[int, int]) -> Tensor:
    """Sees `dim` as (outer, *sizes, the rest), and swaps the two in the middle. One size may be -1, for no rest."""
    rest = () if -1 in sizes else (-1,)
    return value.unflatten(dim, (outer, *sizes, *rest)).transpose(dim + 1, dim + 2).contiguous().view(value.shape)


def query_halves(value: Tensor, config: Any) -> Tensor:
    """The two halves of each head were interleaved."""
    return _regrouped(value, 0, config.num_attention_heads, (-1, 2))


def key_halves(value: Tensor, config: Any) -> Tensor:
    return _regrouped(value, 0, config.num_key_value_heads, (-1, 2))


def minus_one(value: Tensor, config: Any) -> Tensor:
    return value - 1


def logarithm(value: Tensor, config: Any) -> Tensor:
    return value.neg().log()


def transposed(value: Tensor, config: Any) -> Tensor:
    """A matrix that the model keeps as (in, out)."""
    return value.transpose(-1, -2)


def interleaved(value: Tensor, config: Any) -> Tensor:
    """Each expert's rows take turns: one of the gate, one of the up projection."""
    return _regrouped(value, 1, 1, (2, value.shape[1] // 2))


def value_heads(value: Tensor, config: Any, dim: int = 0) -> Tensor:
    """The value heads of one key head lie side by side in the model, and a round of key heads apart in the file."""
    keys = config.linear_num_key_heads
    return _regrouped(value, dim, 1, (config.linear_num_value_heads // keys, keys))


def value_heads_in_columns(value: Tensor, config: Any) -> Tensor:
    return value_heads(value, config, 1)


def value_heads_after_keys(value: Tensor, config: Any) -> Tensor:
    start = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return torch.cat([value[:start], value_heads(value[start:], config)])


def _gate_and_up(config: Any, gate: Tensor, up: Tensor) -> Tensor:
    return torch.cat([gate, up], 0)


def _experts_gate_and_up(config: Any, gate: Tensor, up: Tensor) -> Tensor:
    return torch.cat([gate, up], 1)


def _keys_and_values(config: Any, keys: Tensor, values: Tensor) -> Tensor:
    return torch.cat([keys.transpose(1, 2), values], 1).flatten(0, 1)


def _by_key_head(config: Any, qkv: Tensor, gate: Tensor) -> Tensor:
    heads = config.linear_num_key_heads
    keys = heads * config.linear_key_head_dim
    parts = (*qkv.split([keys, keys, len(gate)]), gate)
    return torch.cat([part.unflatten(0, (heads, -1)) for part in parts], 1).flatten(0, 1)


JOINS: dict[str, tuple[tuple[str, ...], Callable[..., Tensor]]] = {
    "ffn_gate_up": (("ffn_gate", "ffn_up"), _gate_and_up),
    "ffn_gate_up_shexp": (("ffn_gate_shexp", "ffn_up_shexp"), _gate_and_up),
    "ffn_gate_up_exps": (("ffn_gate_exps", "ffn_up_exps"), _experts_gate_and_up),
    "attn_kv_b": (("attn_k_b", "attn_v_b"), _keys_and_values),
    "ssm_in": (("attn_qkv", "attn_gate"), _by_key_head),
}
"""One tensor of the model that a file may have in parts."""

SPLITS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
"""Tensors of the model whose rows a file may have in one."""
