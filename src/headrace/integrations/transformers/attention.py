"""Attention for one new token in 16 bits on the CPU, which a packed model would otherwise spend its time in.

With a single query, torch's kernel takes a path that is several times slower than the one it takes with two. So the
heads that share keys become the queries of one head, and a head that shares none is asked twice. The sums are the same
but may round differently, so only models whose products are fused do this.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

_modules: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def group_queries(model: nn.Module) -> None:
    _register()
    _modules.update(model.modules())


@functools.cache
def _register() -> None:
    """Under the same name, since models test for it. Other models' calls pass through unchanged."""
    AttentionInterface.register("sdpa", functools.partial(_attend, AttentionInterface()["sdpa"]))


def _attend(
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
    is_slow = not torch.compiler.is_compiling() and length == 1 and query.is_cpu and query.element_size() == 2
    by_head = (attention_mask is not None and attention_mask.shape[1:3] != (1, 1)) or any(
        isinstance(kwargs.get(name), Tensor) for name in ("position_bias", "s_aux")
    )
    if not is_slow or by_head or args or kwargs.get("cache") is not None or module not in _modules:
        return sdpa(module, query, key, value, attention_mask, *args, **kwargs)
    group = heads // key.shape[1]
    queries = query.reshape(batch, -1, group, size).expand(-1, -1, max(group, 2), -1)
    out, _ = sdpa(None, queries, key, value, attention_mask, **kwargs | {"is_causal": False})
    return out[:, :group].transpose(1, 2).reshape(batch, 1, heads, -1), None
