"""Tensor subclasses that wrap other tensors (DTensor, torchao's, quanto's), through torch's flatten protocol."""

from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any

import torch


def inner_names(tensor: Any) -> list[str]:
    """The attributes that hold a wrapper's tensors. None for any other tensor."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return [name for name in names if isinstance(getattr(tensor, name), torch.Tensor)]  # A DTensor adds its mesh.


class _Slotted:
    """As much of a dict as it takes to read and replace the attributes of an object with `__slots__`."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def get(self, name: str) -> Any:
        return getattr(self._owner, name, None)

    def __setitem__(self, name: str, value: object) -> None:
        setattr(self._owner, name, value)


def table_of(wrapper: torch.Tensor, name: str) -> Any:
    """What holds one of a wrapper's tensors under its name, unless that is computed."""
    in_slot = isinstance(getattr(type(wrapper), name, None), MemberDescriptorType)
    return _Slotted(wrapper) if in_slot else vars(wrapper)


def rebuilt(wrapper: Any, inner: Callable[[str], torch.Tensor]) -> torch.Tensor:
    """A wrapper like this one around other tensors, which `inner` gives by name."""
    names, context = wrapper.__tensor_flatten__()
    sizes = (None, None) if type(wrapper).__module__.startswith("optimum.quanto") else (wrapper.shape, wrapper.stride())
    parts = {name: getattr(wrapper, name) for name in names} | {name: inner(name) for name in inner_names(wrapper)}
    new = type(wrapper).__tensor_unflatten__(parts, context, *sizes)
    assert isinstance(new, torch.Tensor)
    return new
