"""The one way to a weight: the placeholder in its module, and what operators do with it.

Any operator gets a lazy tensor's values through the dispatcher (`tensors/lazy.py`). Two things are added here. Hot
operators take a shortcut past the dispatcher, and products with packed weights are computed from the packed bytes.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from headrace import torch_private
from headrace.quantization import products
from headrace.quantization.matrix import Matrix
from headrace.runtime.experts import operators as on_tables
from headrace.runtime.model.selection import within
from headrace.runtime.model.weights import Weight
from headrace.tensors.layout import Layout
from headrace.tensors.lazy import HANDLERS, Lazy, real
from headrace.tensors.storage import LazyStorage, State
from headrace.torch_private import never_compiled

aten = torch.ops.aten

WITHOUT_SHORTCUTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
"""These choose other kernels if a weight inside them has a `__torch_function__`."""


_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_LINEAR, _is_grad_enabled = functional.linear, torch.is_grad_enabled
_SETS_REQUIRES_GRAD = {torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__}  # type: ignore[attr-defined]


class Placeholder(Lazy):
    """A lazy tensor in a module."""

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is _LINEAR and not kwargs and not _is_grad_enabled():  # Most calls of a model that fits end here.
            x, weight, *bias = args
            if type(weight) is cls and (kept := weight._storage.views.get(id(weight))) and kept[0] is weight._layout:
                return func(x, kept[1], *bias)
        elif func in _SETS_REQUIRES_GRAD:
            args[0]._storage.views.clear()
        kwargs = kwargs or {}
        others = tuple(kind for kind in types if not issubclass(kind, Lazy)) if len(types) > 1 else ()
        if others and (result := others[0].__torch_function__(func, others, args, kwargs)) is not NotImplemented:
            return result
        with torch_private.without_torch_function():
            shortcut = None if kwargs or torch.is_grad_enabled() else _SHORTCUTS.get(func)
            if (
                shortcut
                and not torch_private.in_transform()
                and (result := shortcut(func, *args)) is not NotImplemented
            ):
                return result
            return _OVERRIDDEN.get(func, func)(*args, **kwargs)


_OWN_METHODS = {"data_ptr", "const_data_ptr", "untyped_storage", "numpy", "tolist"}.intersection(dir(torch.Tensor))
_OVERRIDDEN = {getattr(torch.Tensor, name): getattr(Lazy, name) for name in _OWN_METHODS}
"""For calls such as `torch.Tensor.data_ptr(weight)`."""


def give_shortcuts(roots: Iterable[nn.Module], weights: Iterable[Weight]) -> None:
    picky = [module for root in roots for module in root.modules() if isinstance(module, WITHOUT_SHORTCUTS)]
    without = set(map(id, within(picky)))
    for weight in weights:
        kind = Placeholder if without.isdisjoint(slot.module_id for slot in weight.slots) else Lazy
        for slot in weight.slots:
            slot.placeholder.__class__ = kind


# Shortcuts. They are taken only without gradients, as autograd would save a lease in place of the placeholder.


def _values(weight: Lazy) -> torch.Tensor:
    storage = weight._storage
    if (kept := storage.views.get(id(weight))) and kept[0] is weight._layout:
        return kept[1]  # type: ignore[no-any-return]
    if storage.packed or storage.table or not isinstance(weight, nn.Parameter):
        return _like_a_parameter(weight)
    layout, view = storage.keep_view(id(weight), lambda: (weight._layout, _like_a_parameter(weight)))
    return view if layout is weight._layout else _like_a_parameter(weight)  # type: ignore[no-any-return]


def _like_a_parameter(weight: Lazy) -> torch.Tensor:
    """matmul chooses its kernel by `requires_grad`. Autocast keeps its casts of leaves, so only what stays is one."""
    with torch_private.outside_inference_mode():
        view, storage, requires_grad = real(weight), weight._storage, weight.requires_grad
        if requires_grad and storage.state is State.RESIDENT and not storage.packed:
            view = torch_private.make_leaf(torch.Tensor, view)
        view.requires_grad = requires_grad
        return view


def _on_values(func: Any, *args: Any) -> Any:
    return func(*[_values(item) if type(item) is Placeholder else item for item in args])


def _product(func: Any, *args: Any) -> Any:
    for item in args:
        if isinstance(item, Lazy) and (item._storage.packed or item._storage.table):
            return NotImplemented
        if isinstance(item, torch.Tensor) and not item.numel():
            return NotImplemented
    return _on_values(func, *args)


def _linear(func: Any, x: Any, weight: Any, bias: Any = None) -> Any:
    if type(weight) is not Placeholder or type(x) is not torch.Tensor or not x.numel():
        return NotImplemented
    storage = weight._storage
    if storage.packed is None and storage.table is None:
        return func(x, _values(weight), _values(bias) if type(bias) is Placeholder else bias)
    if bias is not None and bias.dim() != 1:
        return NotImplemented
    dtype, kind = weight._layout.dtype, storage.device.type
    if torch.is_autocast_enabled(kind) and torch.float64 not in (dtype, x.dtype) and x.is_floating_point():
        dtype = torch.get_autocast_dtype(kind)
        x, bias = x.to(dtype), bias if bias is None else real(bias).to(dtype)
    return _fused(x, weight, weight._layout, bias) if x.dtype == dtype else NotImplemented


_SHORTCUTS: dict[Any, Callable[..., Any]] = {functional.linear: _linear}
_SHORTCUTS |= dict.fromkeys(
    [torch.addmm, torch.mm, torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__], _product
)
_SHORTCUTS |= dict.fromkeys([functional.conv1d, functional.conv2d, functional.conv3d], _on_values)
_SHORTCUTS |= dict.fromkeys([functional.conv_transpose1d, functional.conv_transpose2d], _on_values)


# Products on packed bytes. Below autograd, so backward multiplies by the same bytes, and saves only the placeholder.


def _packed_operand(weight: Lazy, layout: Layout) -> tuple[Matrix, torch.Tensor] | None:
    """A view of a weight as [out, in], and a lease on its packed bytes. None if it has to be dequantized."""
    storage: LazyStorage = weight._storage
    if storage.table and (expert := storage.table.locate(layout)):
        storage, layout = expert
    elif storage.copied and (base := storage.base()):  # As autocast makes them: the same weight in another dtype.
        _, _, before, after = storage.copied
        if before[1:] != after[1:] or base.device != storage.device or not after.dtype == layout.dtype in _FLOATS:
            return None
        storage, layout = base, layout._replace(dtype=before.dtype)
    packed, owner = storage.packed, storage.owner()
    if packed is None or owner is None or not owner.fused or (matrix := packed.matrix(layout)) is None:
        return None
    data, still_packed = storage.lease()
    return (matrix, data) if still_packed is packed else None


def _fused(x: torch.Tensor, weight: Lazy, layout: Layout, bias: Any = None) -> Any:
    storage = weight._storage
    if x.device != storage.device or (bias is not None and bias.shape != layout.shape[:1]):
        return NotImplemented
    operand = storage.views.get(layout) or storage.keep_view(layout, lambda: _packed_operand(weight, layout))
    if operand is None:
        return NotImplemented
    matrix, packed = operand
    return products.linear(x, matrix, packed, bias if bias is None else real(bias))


def _mm(func: Any, left: Any, right: Any, bias: Any = None) -> Any:
    if left.dtype != right.dtype:
        return NotImplemented
    if isinstance(right, Lazy) and not left.numel():  # Some models call every expert, with or without tokens.
        return aten.mm.default(real(left), on_tables.blank(right))
    if isinstance(right, Lazy):
        return _fused(real(left), right, right._layout.t(), bias) if not isinstance(left, Lazy) else NotImplemented
    if isinstance(left, Lazy) and bias is None and (out := _fused(right.t(), left, left._layout)) is not NotImplemented:
        return out.t().contiguous()
    return NotImplemented


def _addmm(func: Any, bias: Any, left: Any, right: Any, **scales: Any) -> Any:
    return _mm(func, left, right, bias) if not scales and bias.dtype == left.dtype else NotImplemented


def _mv(func: Any, weight: Any, x: Any) -> Any:
    is_product = isinstance(weight, Lazy) and weight.dtype == x.dtype
    return _fused(real(x), weight, weight._layout) if is_product else NotImplemented


def _bmm(func: Any, left: Any, right: Any) -> Any:
    if isinstance(right, Lazy) and left.dtype == right.dtype and len(left) == len(right):
        dtype, shape, stride, offset = right._layout
        if not stride[0] or shape[0] == 1:  # One matrix, as matmul broadcasts it.
            return _fused(real(left), right, Layout(dtype, shape[1:], stride[1:], offset).t())
    return on_tables.bmm(func, left, right)


def _composite(func: Any, *args: Any, **kwargs: Any) -> Any:
    """In inference mode these arrive whole, and their parts are what the other handlers know."""
    storages = (item._storage for item in args if isinstance(item, Lazy))
    is_special = any(storage.packed or storage.table or storage.copied for storage in storages) or not args[0].numel()
    return func.decompose(*args, **kwargs) if is_special else NotImplemented


def _embedding(func: Any, weight: Any, index: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """One that is tied to a head is no table, but there is still no need to dequantize all of it."""
    packed = weight._storage.packed if isinstance(weight, Lazy) and not weight._storage.table else None
    if packed is None or (matrix := packed.matrix(weight._layout)) is None or not index.numel():
        return on_tables.embedding(func, weight, index)
    places = real(index).flatten().long()
    if places.is_cpu and not 0 <= places.min() <= places.max() < len(weight):
        raise IndexError("index out of range in self")
    data, still_packed = weight._storage.lease()
    if still_packed is not packed:
        return NotImplemented
    if not places.is_cpu:  # Torch checks the range here as in a plain model, without making the host wait.
        places = func(torch.arange(len(weight), device=places.device)[:, None], places).flatten()
    return products.rows(matrix, data, places).view(*index.shape, -1)


HANDLERS.update(
    {
        "aten::mm": _mm,
        "aten::addmm": _addmm,
        "aten::mv": _mv,
        "aten::bmm": _bmm,
        "aten::linear": _composite,
        "aten::matmul": _composite,
        "aten::embedding": _embedding,
        "aten::index.Tensor": on_tables.index,
        "aten::index_select": on_tables.index_select,
        "aten::_grouped_mm": on_tables.grouped_mm,
        "aten::add.Tensor": on_tables.add_delta,
        "aten::baddbmm": on_tables.add_delta,
    }
)
