"""Quicker ways for the rest of a model whose products are fused, and whose last bits have thus changed anyway.

transformers finds an attention function by a name that models also test for, so functions are wrapped where they are. A
wrapper passes other models' calls through, and is taken off when the last model that needs it is deleted or no longer
offloaded.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from headrace.integrations.transformers.speedups import attention, packed_experts, upcast

Function = Callable[..., Any]


class _Sdpa:
    """The entry in transformers' registry, as an attribute."""

    function = property(
        lambda _: AttentionInterface()["sdpa"], lambda _, function: AttentionInterface.register("sdpa", function)
    )


_SDPA = _Sdpa()


class _Wrapped:
    """While this lives, `quicker` gets the function and its arguments wherever a chosen module would be slow."""

    def __init__(self, owner: object, name: str, quicker: Function) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            is_slow = not torch.compiler.is_compiling() and args and _is_slow(*args, *kwargs.values())
            return quicker(original, *args, **kwargs) if is_slow else original(*args, **kwargs)

        def unwrap() -> None:
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

        setattr(owner, name, wrapper)
        weakref.finalize(self, unwrap)


_wrapped: "weakref.WeakValueDictionary[tuple[object, str], _Wrapped]" = weakref.WeakValueDictionary()
_needed_by: "weakref.WeakKeyDictionary[object, set[_Wrapped]]" = weakref.WeakKeyDictionary()
_engines: "weakref.WeakKeyDictionary[nn.Module, weakref.ref[object]]" = weakref.WeakKeyDictionary()


def install(model: nn.Module, engine: object) -> None:
    """For as long as `engine` lives."""

    def wrap(owner: object, name: str, quicker: Function) -> None:
        _wrapped[owner, name] = wrapped = _wrapped.get((owner, name)) or _Wrapped(owner, name, quicker)
        _needed_by.setdefault(engine, set()).add(wrapped)

    packed_experts.install(model, engine)
    for module in model.modules():
        _engines[module], cls = weakref.ref(engine), type(module)
        if not cls.__module__.startswith("transformers"):
            continue
        implementation = getattr(getattr(module, "config", None), "_attn_implementation", None)
        if implementation == "sdpa":
            wrap(_SDPA, "function", attention.with_grouped_queries)
        if implementation == "eager" and hasattr(file := sys.modules.get(cls.__module__), "eager_attention_forward"):
            wrap(file, "eager_attention_forward", upcast.call)
        if "forward" in vars(cls) and any(map(upcast.helps, module.children())):
            wrap(cls, "forward", upcast.call)


def _is_slow(module: Any, *inputs: Any) -> bool:
    """Whether a chosen module computes in 16 bits on the CPU."""
    if module not in _engines or _engines[module]() is None:
        return False
    x = next((value for value in inputs if isinstance(value, Tensor)), None)
    return x is not None and x.is_cpu and x.element_size() == 2
