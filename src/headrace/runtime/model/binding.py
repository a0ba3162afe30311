"""Ordinary tensors in the placeholders' stead, for code that cannot take a placeholder.

That is a compiled block, whose writes bump the version counter, and a C++ extension that is no torch operator.
"""

import copy
from typing import Any

import torch

from headrace import torch_private
from headrace.runtime.model.weights import Slot
from headrace.tensors.lazy import Lazy


class Bound(torch.Tensor):
    """To kernels and to the compiler it is an ordinary tensor. Its attributes and gradient are the placeholder's."""

    __slots__ = ("placeholder", "version_at_first")
    placeholder: Lazy
    version_at_first: int

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, placeholder: Lazy, data: torch.Tensor) -> "Bound":
        with torch_private.outside_inference_mode():
            bound = torch_private.make_leaf(cls, placeholder._layout.view(data))
            bound.placeholder, bound.__dict__ = placeholder, placeholder.__dict__
            bound.version_at_first = torch_private.version_of(bound)
            if placeholder.requires_grad:
                bound.requires_grad_().register_post_accumulate_grad_hook(_pass_on_gradient)
        return bound

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self.detach()  # Unlike the usual `.data`, this shares the version counter, so writes are noticed.

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.placeholder.data = value
        torch_private.set_data(self, self.placeholder.lend())

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.placeholder, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.placeholder.__reduce_ex__(protocol)


def _pass_on_gradient(bound: Any) -> None:
    """For a block that turns gradients on by itself."""
    gradient, bound.grad = bound.grad, None
    bound.placeholder.backward(gradient)


def bind(slot: Slot, lend: bool) -> Bound | None:
    """With `lend`, writes through the address are noticed too."""
    placeholder = slot.placeholder
    if slot.entries.get(slot.name) is not placeholder or not isinstance(placeholder, Lazy):
        return None
    storage, key = placeholder._storage, (slot, placeholder.requires_grad)
    if owner := storage.arrival and storage.owner():  # A write has to show in the storage's own bytes.
        with owner.lock:
            storage.finish_loading()
    if lend or storage.packed:
        bound = Bound.of(placeholder, storage.lend() if lend else storage.read())
    elif key in storage.views:
        bound = storage.views[key]
    else:
        bound = storage.keep_view(key, lambda: Bound.of(placeholder, storage.read()))
    slot.entries[slot.name] = bound
    return bound


def unbind(slot: Slot, bound: Bound) -> None:
    if slot.entries.get(slot.name) is bound:
        slot.entries[slot.name] = slot.placeholder
    if bound.placeholder._storage.packed and torch_private.version_of(bound) != bound.version_at_first:
        bound.placeholder.data.copy_(bound.detach())  # It was a dequantized copy.


def placeholder_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.placeholder if isinstance(tensor, Bound) else tensor
