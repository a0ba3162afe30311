"""transformers' experts on packed stacks, through its public registry of implementations.

Its own choice for a few tokens on a GPU gathers a copy of each picked expert, which would dequantize them. And for a
single token there is nothing to sort, which saves a dozen operators in each layer.
"""

import functools
import weakref
from typing import Any

import torch
from torch import nn

from headrace.runtime.experts import operators
from headrace.runtime.experts.tables import table_of
from headrace.tensors.lazy import HANDLERS, is_packed


class _Name(str):
    """A pickled model is a plain one, and may be loaded where this name is not registered."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("grouped_mm",)

    def __deepcopy__(self, memo: Any) -> "_Name":
        return self


NAME = _Name("headrace")

HANDLERS["transformers::grouped_mm_fallback"] = operators.grouped_mm  # What it calls on GPUs before sm_80.


def install(model: nn.Module, engine: object) -> None:
    """For as long as `engine` lives."""
    for module in model.modules():
        config: Any = getattr(module, "config", None)
        is_default = (before := getattr(config, "_experts_implementation", None)) in ("auto", "grouped_mm")
        if is_default and hasattr(module, "is_transposed") and is_packed(getattr(module, "down_proj", None)):
            _register()
            config._experts_implementation = NAME
            weakref.finalize(engine, _uninstall, config, before)


def _uninstall(config: Any, before: str | None) -> None:
    if config._experts_implementation == NAME:
        config._experts_implementation = before


@functools.cache
def _register() -> None:
    from transformers.integrations.moe import ExpertsInterface

    ExpertsInterface.register(str(NAME), functools.partial(_forward, ExpertsInterface()["grouped_mm"]))


def _forward(general: Any, module: Any, hidden_states: torch.Tensor, top_k_index: Any, top_k_weights: Any) -> Any:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    is_special = torch.compiler.is_compiling() or torch.is_grad_enabled() or len(hidden_states) != 1
    if is_special or getattr(module, "has_post_expert_norm", False) or getattr(module, "_is_expert_parallel", False):
        return general(module, hidden_states, top_k_index, top_k_weights)
    up, down = getattr(module, first), module.down_proj
    picks = top_k_index[0].tolist() if table_of(up) and table_of(down) else []
    groups = {expert: (at, at + 1) for at, expert in enumerate(picks)}
    if not picks or len(groups) < len(picks) or max(picks) >= module.num_experts:
        return general(module, hidden_states, top_k_index, top_k_weights)

    def project(x: torch.Tensor, stack: Any, name: str) -> torch.Tensor:
        x = x.to(stack._layout.dtype)
        out = operators.multiply_groups(x, stack, groups, operators.plain_product, not module.is_transposed)
        return out.add_(getattr(module, f"{name}_bias")[top_k_index[0]]) if module.has_bias else out

    hidden = project(hidden_states.expand(len(picks), -1), up, first)
    out = project(module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden), down, "down_proj")
    return (out * top_k_weights.view(-1, 1)).sum(0, keepdim=True).to(hidden_states.dtype)
