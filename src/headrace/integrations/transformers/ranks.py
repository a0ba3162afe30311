"""Joins the ranks that torchrun has started, and has transformers split a model between them."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import distributed

from headrace.backends import resolve_device
from headrace.errors import OptionError
from headrace.integrations.transformers import expert_counts

ARGUMENTS = frozenset({"tp_plan", "tp_size", "distributed_config"})
"""Those of transformers' loader that split a model."""
_WHOLE_ACTIVATIONS = {"colwise": "colwise_gather_output", "rowwise": "rowwise_split_input"}
_lock = threading.Lock()


def launched() -> int:
    """How many ranks were started, with this process as one. 0 without a launcher."""
    started = os.environ.keys() >= {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"}
    return int(os.environ["WORLD_SIZE"]) if started else 0


def join(device: Any) -> torch.device:
    """Start the process group unless there is one. Returns this rank's device, for the option `device`."""
    if not distributed.is_available() or not (launched() or distributed.is_initialized()):
        raise OptionError("Splitting a model needs ranks. Start the program with torchrun --nproc-per-node N.")
    kind = "cuda" if torch.cuda.is_available() else "cpu"  # As transformers chooses for its mesh.
    own = resolve_device(
        f"cuda:{os.environ.get('LOCAL_RANK', torch.cuda.current_device())}" if kind == "cuda" else kind
    )
    if str(device or "auto") not in ("auto", kind, str(own)):
        hint = " CUDA_VISIBLE_DEVICES chooses the GPUs, or none if it is empty." if kind == "cuda" else ""
        raise OptionError(f"device={device!r} cannot be chosen for a model that is split: this rank has {own}.{hint}")
    if kind == "cuda":
        torch.cuda.set_device(own)
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if kind == "cuda" else "gloo")
    return own


def config_for(given: dict[str, Any], cls: type, config: Any) -> Any:
    """The arguments that split a model, as the one that transformers' loader wants."""
    from transformers.distributed import DistributedConfig

    split = given.pop("distributed_config", None)
    if split is not None and given:
        raise OptionError("Give either distributed_config= or tp_plan= and tp_size=, not both.")
    if split is None:
        plan, count = given.get("tp_plan", "auto"), distributed.get_world_size()
        if plan != "auto" and not isinstance(plan, dict):
            raise OptionError(f"tp_plan={plan!r} is neither 'auto' nor a dict. Leave it out not to split the model.")
        if given.get("tp_size", count) != count:
            raise OptionError(f"tp_size={given['tp_size']!r} is not the number of ranks, {count}. Leave it out.")
        split = {"tp_size": count, **given}
        if hasattr(DistributedConfig, "ep_size") and _experts_divide(config.get_text_config(), split["tp_size"]):
            split["ep_size"] = split["tp_size"]  # Newer versions leave experts out of the tensor-parallel plan.
    try:
        split = DistributedConfig(**split) if isinstance(split, dict) else split
    except (TypeError, ValueError) as error:
        raise OptionError(f"distributed_config cannot be used: {error}") from error
    if max(split.fsdp_size or 1, getattr(split, "dp_replicate_size", None) or 1) > 1:
        raise OptionError("FSDP holds its own weights, so they cannot be streamed. Use tp_plan='auto' instead.")
    if split.tp_size > 1 and not isinstance(split.tp_plan, dict):
        _fit_plan(config.get_text_config(), cls, split.tp_size)
    return split


@contextmanager
def no_warm_up() -> Iterator[None]:
    """Before it loads a split model, transformers reserves the whole shard's size on the GPU, or all that there is."""
    from transformers import modeling_utils

    with _lock:
        original, modeling_utils.caching_allocator_warmup = modeling_utils.caching_allocator_warmup, lambda *_: None
        try:
            yield
        finally:
            modeling_utils.caching_allocator_warmup = original


def _experts_divide(config: Any, count: int) -> bool:
    number = expert_counts.in_a_layer(config)
    return bool(config.base_model_ep_plan and number) and number % count == 0


def _fit_plan(config: Any, cls: type, count: int) -> None:
    """Where the heads do not divide, attention's matrices are split all the same, and each rank attends with all."""
    if not (plan := config.base_model_tp_plan):
        raise OptionError(
            f"{cls.__name__} cannot be split between ranks: transformers has no tensor-parallel plan for it. "
            "Run it in one process, or from Python give tp_plan= a dict."
        )
    heads = [getattr(config, name, None) for name in ("num_attention_heads", "num_key_value_heads")]
    if any(isinstance(number, int) and number % count for number in heads):
        config.base_model_tp_plan = {name: new for name in plan if (new := _for_all_heads(name, plan[name]))}


def _for_all_heads(name: str, style: str) -> str | None:
    """None leaves a module whole."""
    if not re.search("attn|attention", name) or style in _WHOLE_ACTIVATIONS.values():
        return style
    return _WHOLE_ACTIVATIONS.get(style.removeprefix("unit_")) if name.endswith("proj") else None
