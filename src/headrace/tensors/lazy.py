"""The lazy tensor: what `open_checkpoint` gives, and the placeholder that stands in a module for a weight.

It reports the real device and dtype and has no memory of its own. Views, casts, moves and concatenations of it are
lazy again. Any other operator gets the real values, and a write goes to the storage that all its views share.
"""

import copy
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from headrace import torch_private
from headrace.errors import HeadraceError
from headrace.tensors.assemble import concatenate, copy_as
from headrace.tensors.layout import CPU, META, Layout, empty_bytes
from headrace.tensors.source import PART, Recipe, Source
from headrace.tensors.spill import Spill
from headrace.tensors.storage import Copied, LazyStorage
from headrace.torch_private import never_compiled, tree_map_only

OWN_ATTRIBUTES = ("_storage", "_layout", "_addressed", "_is_param", "_plain_class")
HANDLERS: dict[str, Callable[..., Any]] = {}
"""By name, what a higher layer has for operators that need less than all of a weight's values."""


class Lazy(torch.Tensor):
    _storage: LazyStorage
    _layout: Layout

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: type["Lazy"], storage: Any, layout: Any = True, **kwargs: Any) -> Any:
        if isinstance(storage, torch.Tensor):  # Libraries make a parameter's replacement with `type(parameter)(data)`.
            return torch.nn.Parameter(storage, kwargs.get("requires_grad", layout))
        with torch_private.outside_inference_mode():
            lazy = torch_private.make_wrapper(
                cls, layout.dtype, layout.shape, layout.stride, layout.offset, storage.device
            )
        lazy._storage, lazy._layout = storage, layout
        return lazy

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        handler = HANDLERS.get(func.name()) or _handler(func)
        result = handler(func, *args, **(kwargs or {}))
        return _compute(func, *args, **(kwargs or {})) if result is NotImplemented else result

    # What follows does not go through the dispatcher.

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return type(self)(self._storage, self._layout)

    @data.setter
    @never_compiled
    def data(self, value: torch.Tensor) -> None:
        old, new = self._storage, as_lazy(value, self._storage.spill)
        torch_private.set_data(self, new)
        self._storage, self._layout = new._storage, new._layout
        self.__dict__.pop("_addressed", None)
        if owner := old.owner():
            owner.note_replaced(old, self, new._storage)

    @never_compiled
    def _addressable(self) -> torch.Tensor:
        data = self._storage.address()
        if not (isinstance(self, torch.nn.Parameter) and (data is self._storage.data or data is self._storage.host)):
            self._addressed = data  # An address must stay good while this tensor lives.
        return self._layout.view(data)

    def data_ptr(self) -> int:
        return self._addressable().data_ptr()

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._addressable().untyped_storage()[:]  # type: ignore[no-any-return]  # A slice counts as a lease.

    @never_compiled
    def lend(self) -> torch.Tensor:
        """An ordinary tensor that shares this one's bytes. They stay on the device while it lives."""
        return self._layout.view(self._storage.lend()).detach()

    def share_memory_(self) -> torch.Tensor:  # type: ignore[override]
        if self.is_cpu:
            raise HeadraceError(
                "share_memory() needs all the weights in memory. Call the handle's remove() first, "
                "or let each process load the model."
            )
        return self

    def numpy(self, *, force: bool = False) -> Any:
        return self.lend().requires_grad_(self.requires_grad).numpy(force=force)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self.lend().requires_grad_(self.requires_grad).__dlpack__(**kwargs)

    def tolist(self) -> Any:
        return real(self).tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._like_self(real(self).detach()))

    def __format__(self, spec: str) -> str:
        return format(real(self), spec) if self.dim() == 0 else object.__format__(self, spec)

    def _like_self(self, value: torch.Tensor) -> torch.Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(value, self.requires_grad)
        return value.requires_grad_(self.requires_grad)

    def __copy__(self) -> torch.Tensor:
        return self._like_self(self.data)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        storage = self._storage
        if id(storage) not in memo:  # Views of one storage stay views of one storage.
            source = storage.snapshot(may_spill=storage.owner() is not None)
            twin = memo[id(storage)] = LazyStorage(source, storage.nbytes, storage.device, storage.spill)
            if source is None:
                twin.take(storage.read(empty_bytes(storage.nbytes, storage.device, storage.misalignment)))
        tensor = self._like_self(Lazy(memo[id(storage)], self._layout))
        vars(tensor).update(copy.deepcopy(user_attributes(self), memo))
        return tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self, torch.nn.Parameter):
            return torch_private.reduce_parameter(self.data, self.requires_grad, user_attributes(self))
        value = self._addressable().detach().requires_grad_(self.requires_grad)
        if value.device != self.device:
            return torch_private.reduce_to_device(value, self.device)
        return value.__reduce_ex__(protocol)


@torch_private.before_set_data
def _allow_set_data(target: torch.Tensor, value: torch.Tensor) -> bool:
    if isinstance(value, Lazy) and not isinstance(target, Lazy):
        torch_private.set_data(value, value.lend())  # The target is about to take over the value's storage.
    return (isinstance(target, Lazy) or isinstance(value, Lazy)) and not value.is_meta


def user_attributes(tensor: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in OWN_ATTRIBUTES}


def as_lazy(tensor: torch.Tensor, spill: Spill) -> Lazy:
    """A lazy tensor that shares the bytes of `tensor`."""
    if isinstance(tensor, Lazy):
        return Lazy(tensor._storage, tensor._layout)
    layout = Layout.of(tensor)
    return Lazy(LazyStorage.sharing(tensor, *layout.extent, tensor.device, spill), layout._replace(offset=0))


def from_source(source: Source, layout: Layout, device: torch.device, spill: Spill) -> Lazy:
    return Lazy(LazyStorage(source, source.nbytes, device, spill), layout)


def is_packed(tensor: object) -> bool:
    return isinstance(tensor, Lazy) and (source := tensor._storage.source) is not None and source.packed


def real(tensor: torch.Tensor) -> torch.Tensor:
    """The values, for reading. An ordinary tensor is returned as it is."""
    if not isinstance(tensor, Lazy):
        return tensor
    storage, layout = tensor._storage, tensor._layout
    if storage.table and (part := storage.table.read(layout)) is not None:
        return part
    return layout.view(storage.read())


def recipe_of(tensor: object, may_spill: bool = False) -> Recipe | None:
    """How to get today's values from files, if they are in files."""
    if isinstance(tensor, Lazy) and (source := tensor._storage.snapshot(may_spill)):
        return Recipe(source, tensor._layout)
    return None


# Operators. A handler that answers NotImplemented leaves the work to `_compute`.


@functools.cache
def _handler(func: Any) -> Callable[..., Any]:
    name = torch_private.operator_name(func)
    if torch.Tag.inplace_view in func.tags:
        return _reshape_in_place
    if func.is_view and name not in ("_conj", "_neg_view"):
        return _view
    if name.startswith("_foreach_") or (name.startswith("_fused_") and name.endswith("_")):
        return _one_by_one
    if name.startswith("new_") or name.endswith("_like"):
        return _shaped_like
    handlers: dict[str, Callable[..., Any]] = {
        "_to_copy": _convert,
        "clone": _clone,
        "cat": _concatenate,
        "stack": _concatenate,
        "equal": _equal,
        "_has_compatible_shallow_copy_type": lambda *_: True,
        "is_pinned": lambda *_, **__: False,
    }
    return handlers.get(name, _compute)


@functools.cache
def _writes(func: Any) -> tuple[list[tuple[int, str]], bool]:
    """The arguments that an operator writes to, and whether it does so without reading them."""
    name = torch_private.operator_name(func)
    return torch_private.written_arguments(func), name in ("copy_", "fill_", "zero_", "normal_", "uniform_")


def _compute(func: Any, *args: Any, **kwargs: Any) -> Any:
    written, overwrites = _writes(func)
    targets = torch_private.tree_leaves([args[at] if at < len(args) else kwargs.get(name) for at, name in written])
    # What is read comes first, because it may be the very weight that is about to be overwritten.
    values = {id(lazy): real(lazy) for lazy in _lazies(args, kwargs) if not any(lazy is tensor for tensor in targets)}
    if overwrites and torch_private.operator_name(func) == "copy_":
        values.update({id(lazy): real(lazy) for lazy in _lazies(args[1:2], {})})
    stands_for, blank = {}, None
    for lazy in _lazies(targets, {}):
        blank = lazy._storage.blank() if overwrites and lazy._layout.nbytes == lazy._storage.nbytes else None
        value = values[id(lazy)] = lazy._layout.view(lazy._storage.edit() if blank is None else blank)
        stands_for[id(value)] = lazy

    swap = functools.partial(_swapped, values)
    result = func(*map(swap, args), **{name: swap(item) for name, item in kwargs.items()})
    if blank is not None:  # Only now, so that an operator that fails leaves the old values.
        args[0]._storage.overwrite(blank)
    return (
        tree_map_only(torch.Tensor, lambda tensor: stands_for.get(id(tensor), tensor), result) if stands_for else result
    )


def _swapped(values: dict[int, torch.Tensor], item: Any) -> Any:
    return [_swapped(values, inner) for inner in item] if isinstance(item, list) else values.get(id(item), item)


def _lazies(args: Sequence[Any], kwargs: dict[str, Any]) -> list[Lazy]:
    found = []
    for item in (*args, *kwargs.values()):
        if isinstance(item, Lazy):
            found.append(item)
        elif isinstance(item, list):
            found += _lazies(item, {})
    return found


def _one_by_one(func: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
    """Optimizers pass all weights to one operator. Taken one at a time, they need not all be in memory."""
    if not isinstance(first, list) or "out" in kwargs or any(isinstance(x, torch.Tensor) and x.dim() for x in args):
        return NotImplemented
    results: list[torch.Tensor] = []
    for at in range(len(first)):
        rest = [item[at : at + 1] if isinstance(item, list) else item for item in args]
        results += _compute(func, [first[at]], *rest, **kwargs) or []
    return results or None


def _meta(lazy: Lazy) -> torch.Tensor:
    return lazy._layout.view(torch.empty(lazy._storage.nbytes, dtype=torch.uint8, device=META))


_ALIASES = {torch.ops.aten.detach.default, torch.ops.aten.alias.default}


def _view(func: Any, base: Any, *args: Any, **kwargs: Any) -> Any:
    if func in _ALIASES:
        return type(base)(base._storage, base._layout)
    # In inference mode, operators such as `to` and `reshape`, which only may be views, arrive here whole.
    if (result := func.decompose(base, *args, **kwargs)) is not NotImplemented or not isinstance(base, Lazy):
        return result
    views = func(_meta(base), *args, **kwargs)
    if isinstance(views, torch.Tensor):
        return type(base)(base._storage, Layout.of(views))
    return [type(base)(base._storage, Layout.of(view)) for view in views]


def _reshape_in_place(func: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(target, Lazy):
        return func(target, *tree_map_only(Lazy, Lazy.lend, args), **kwargs)
    if func is torch.ops.aten.set_.source_Tensor:
        target.data = args[0]
    elif torch_private.operator_name(func) in ("set_", "resize_", "resize_as_"):
        target.data = func(real(target).clone(), *tree_map_only(Lazy, real, args), **kwargs)
    else:
        target.data = Lazy(target._storage, Layout.of(func(_meta(target), *args, **kwargs)))
    return target


def _shaped_like(func: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(model, Lazy) or _lazies(args, {}):
        return NotImplemented
    if torch_private.operator_name(func).startswith("new_"):
        return func(torch.empty(0, dtype=model.dtype, device=model.device), *args, **kwargs)
    return func(torch.empty_like(_meta(model), device=model.device), *args, **kwargs)


def _convert(func: Any, lazy: Lazy, **kwargs: Any) -> Any:
    device = kwargs.get("device") or lazy.device
    if device.type == "meta":
        return func(_meta(lazy), **kwargs)
    device = CPU if device.type == "cpu" else torch.empty(0, device=device).device
    # A move of what is only in memory goes through a file, or moving a model would pull all of it in.
    recipe = recipe_of(lazy, may_spill=device != lazy.device and lazy._storage.owner() is not None)
    if recipe is None or kwargs.get("pin_memory"):
        return NotImplemented
    form = kwargs.get("memory_format") or torch.preserve_format
    layout = Layout.of(torch.empty_like(_meta(lazy), dtype=kwargs.get("dtype"), memory_format=form))
    result, base = from_source(copy_as(recipe, layout), layout, device, lazy._storage.spill), lazy._storage
    if base.owner() and not base.table:
        result._storage.copied = Copied(weakref.ref(base), recipe.source, lazy._layout, layout)
    elif base.copied:  # A copy of a copy is all that keeps the first alive.
        result._storage.copied = Copied(lambda: base, recipe.source, lazy._layout, layout)
    return result


def _clone(func: Any, lazy: Lazy, memory_format: torch.memory_format | None = None) -> Any:
    """`contiguous()` stays lazy. A plain `clone()` is how one asks for an ordinary tensor."""
    if memory_format in (None, torch.preserve_format) or lazy.is_contiguous(memory_format=memory_format):
        return NotImplemented
    return _convert(func, lazy, memory_format=memory_format)


def _concatenate(func: Any, tensors: list[Any], dim: int = 0, **kwargs: Any) -> Any:
    if kwargs or not all(isinstance(tensor, Lazy) for tensor in tensors):
        return NotImplemented
    if torch_private.operator_name(func) == "stack":
        tensors = [Lazy(tensor._storage, Layout.of(_meta(tensor).unsqueeze(dim))) for tensor in tensors]
    first = tensors[0]
    dim += first.dim() if dim < 0 else 0
    kinds = {
        (tensor.dtype, tensor.device, tensor.dim(), tensor.shape[:dim], tensor.shape[dim + 1 :]) for tensor in tensors
    }
    recipes = [recipe for tensor in tensors if (recipe := recipe_of(tensor))]
    # Weights in use are read as they come, in their order. Only a checkpoint's tensors are fused lazily.
    kept = any(tensor._storage.owner() for tensor in tensors)
    if kept or len(kinds) > 1 or len(recipes) < len(tensors) or not 0 <= dim < first.dim():
        return NotImplemented
    shape = list(first.shape)
    shape[dim] = sum(tensor.shape[dim] for tensor in tensors)
    layout = Layout.row_major(first.dtype, shape)
    return from_source(concatenate(recipes, dim, layout), layout, first.device, first._storage.spill)


def _equal(func: Any, left: Any, right: Any) -> Any:
    """Loaders compare tied weights that were stored twice. Piece by piece, that takes no memory."""
    recipes = [recipe for lazy in (left, right) if (recipe := recipe_of(lazy)) and not lazy._storage.owner()]
    if len(recipes) < 2 or left._layout != right._layout or left._layout.nbytes <= PART:
        return NotImplemented
    if any(recipe.source.nbytes != recipe.layout.nbytes or not recipe.source.slice(0, 0) for recipe in recipes):
        return NotImplemented
    pairs = zip(recipes[0].source.parts(), recipes[1].source.parts(), strict=True)
    return all(torch.equal(a.read().view(left.dtype), b.read().view(left.dtype)) for (_, a), (_, b) in pairs)
