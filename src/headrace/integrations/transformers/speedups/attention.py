"""Attention for one new token in 16 bits on the CPU, which a packed model would otherwise spend its time in.

With a single query, torch's kernel takes a path that is several times slower than the one it takes with two. So the
heads that share keys become the queries of one head, and a head that shares none is asked twice. The sums are the same
but may round differently.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def with_grouped_queries(
    sdpa: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    batch, heads, length, size = query.shape
    by_head = (attention_mask is not None and attention_mask.shape[1:3] != (1, 1)) or any(
        isinstance(kwargs.get(name), Tensor) for name in ("position_bias", "s_aux")
    )
    if length != 1 or by_head or args or kwargs.get("cache") is not None:
        return sdpa(module, query, key, value, attention_mask, *args, **kwargs)
    group = heads // key.shape[1]
    queries = query.reshape(batch, -1, group, size).expand(-1, -1, max(group, 2), -1)
    out, _ = sdpa(None, queries, key, value, attention_mask, **kwargs | {"is_causal": False})
    return out[:, :group].transpose(1, 2).reshape(batch, 1, heads, -1), None
