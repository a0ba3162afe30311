"""A weight, the places in modules that refer to it, and the ordinary view that a running block sees there."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from headrace import torch_private
from headrace.planning.plan import WeightSize
from headrace.quantization.packed import Widen, held_form
from headrace.tensors.cell import Cell, nobody
from headrace.tensors.lazy import Lazy
from headrace.tensors.source import Stored
from headrace.torch_private import never_compiled
from headrace.transfer.cargo import Origin, room_for

SAMPLE_STEP = 2039


class Bound(torch.Tensor):
    """Stands in a module for a placeholder while its block runs. To kernels it is an ordinary tensor."""

    __slots__ = ("placeholder",)
    placeholder: Lazy

    __torch_function__ = torch_private.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, placeholder: Lazy, data: torch.Tensor, passing: bool) -> "Bound":
        with torch.inference_mode(False):
            view = placeholder._layout.view(data)
            # Autocast caches its casts of fp32 leaves that are not views, and would end up holding the whole model.
            cached = passing and view.dtype == torch.float32 and torch.is_autocast_enabled(data.device.type)
            bound = view.as_subclass(cls) if cached else torch_private.make_leaf(cls, view)
            bound.placeholder, bound.__dict__ = placeholder, placeholder.__dict__
            if placeholder.requires_grad:  # matmul chooses its kernel by this, also without gradients.
                bound.requires_grad_().register_post_accumulate_grad_hook(_pass_on_gradient)
        return bound

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        return self.detach()  # Unlike the usual `.data`, this shares the version counter, so writes are noticed.

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.placeholder.data = value
        torch_private.set_data(self, self.placeholder.lend())

    @property  # type: ignore[override]
    def grad(self) -> torch.Tensor | None:
        return self.placeholder.grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        self.placeholder.grad = value

    @property
    def _version(self) -> int:  # type: ignore[override]
        return torch_private.version_of(self.placeholder) + torch_private.version_of(self)

    def requires_grad_(self, requires_grad: bool = True) -> "Bound":  # type: ignore[override]
        self.placeholder.requires_grad_(requires_grad)
        super().requires_grad_(requires_grad)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return copy.deepcopy(self.placeholder, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.placeholder.__reduce_ex__(protocol)


def _pass_on_gradient(bound: torch.Tensor) -> None:
    """For a block that turns gradients on by itself."""
    assert isinstance(bound, Bound)
    gradient = torch_private.own_gradient.__get__(bound)
    torch_private.own_gradient.__set__(bound, None)
    bound.placeholder.backward(gradient)


@dataclass(eq=False, slots=True)
class Slot:
    """An entry in a module's parameters or buffers."""

    table: dict[str, Any]
    name: str
    placeholder: Any
    module_id: int
    bindable: bool
    bound: Bound | None = None
    sample: torch.Tensor | None = None

    def bind(self) -> Bound | None:
        placeholder: Lazy = self.placeholder
        bound = self.bound
        cell = placeholder._cell
        if self.table.get(self.name) is not placeholder or cell.writes_unseen:
            return None
        if cell.data is None:
            weight = cell.keeper() if cell.held and cell.held.data is not None else None
            if not isinstance(weight, Weight):
                return None
            bound = weight.bind_widened(placeholder)
        elif bound is None or bound.requires_grad != placeholder.requires_grad:
            bound = Bound.of(placeholder, cell.data, passing=not cell.resident)
            self.bound = bound if cell.resident else None
        if cell.writes_unseen is None and cell.data is not None:
            self.sample = cell.data[::SAMPLE_STEP].clone()
        self.table[self.name] = bound
        return bound

    def unbind(self, bound: Bound) -> None:
        if self.table.get(self.name) is bound:
            self.table[self.name] = self.placeholder
        if self.sample is not None:
            # A write through a view's `.data`, or through numpy, bumps no version. The first call shows who does that.
            cell, sample, self.sample = self.placeholder._cell, self.sample, None
            cell.writes_unseen = cell.data is not None and not torch.equal(cell.data[::SAMPLE_STEP], sample)
            if cell.writes_unseen:
                cell.changed()


@dataclass(eq=False)
class Packing:
    """What makes a weight packed: placeholders point to `cell`, whose bytes are widened from the weight's own."""

    cell: Cell
    widen: Widen
    wide: Callable[[], torch.Tensor | None] = nobody
    """The widened bytes, while a block has them."""


class Home(Protocol):
    def work_space(self, nbytes: int) -> torch.Tensor: ...
    def load(self, weight: "Weight") -> torch.Tensor: ...
    def in_use(self, weight: "Weight") -> torch.Tensor | None: ...
    def replace(self, weight: "Weight", tensor: torch.Tensor, cell: Cell) -> None: ...


@dataclass(eq=False)
class Weight:
    """One run of bytes under a budget, however many names and views the model has for it."""

    name: str
    component: str
    cell: Cell
    slots: list[Slot] = field(default_factory=list)
    keep: bool = False
    stream: bool = False
    rank: float = 0.0
    """Its place in a pass."""
    uses: float = 1.0
    """How often a pass needs it."""
    block: int = 0
    on_device: bool = False
    below: torch.device | None = None
    """With `on_device`, where the plan wants it: the CPU or a second GPU, which then has the cell's `host`."""
    home: Callable[[], Any] = nobody
    packing: Packing | None = None

    @classmethod
    def of(cls, name: str, component: str, cell: Cell, rank: float) -> "Weight":
        """For placeholders that point to `cell`. If its source is packed, the weight is the packed bytes."""
        untouched = cell.data is None and cell.host is None
        source, widen = held_form(cell.source) if cell.source and untouched else (None, None)
        if source is None or widen is None:
            return cls(name, component, cell, rank=rank)
        held = cell.held or Cell(source, source.nbytes, cell.device, cell.spill)
        return cls(name, component, held, rank=rank, packing=Packing(cell, widen))

    @property
    def value_cell(self) -> Cell:
        """The cell that the placeholders point to."""
        return self.packing.cell if self.packing else self.cell

    def attach(self, home: Home) -> None:
        self.home = weakref.ref(home)
        self.cell.keeper = weakref.ref(self)
        self.value_cell.held = held = self.cell if self.packing else None
        if held:
            self.value_cell.keeper = lambda: held.keeper()

    def load(self) -> torch.Tensor:
        return self._widened(self.home().load(self))

    def in_use(self) -> torch.Tensor | None:
        data = self.home().in_use(self)
        return None if data is None else self._widened(data)

    def replace(self, tensor: torch.Tensor, cell: Cell) -> None:
        if not self.packing:
            self.home().replace(self, tensor, cell)
        elif cell is not self.packing.cell:
            with self.home().lock:
                if all(slot.placeholder is tensor for slot in self.slots):
                    self._end_packing()
                self.home().replace(self, tensor, cell)

    # Packed weights

    @never_compiled
    def _widened(self, data: torch.Tensor) -> torch.Tensor:
        if not (packing := self.packing):
            return data
        if (wide := packing.wide()) is None:
            with self.home().lock, torch.inference_mode(False):
                packing.widen(data, wide := self.home().work_space(packing.cell.nbytes))
        return wide

    def bind_widened(self, placeholder: Lazy) -> Bound:
        assert self.packing
        assert self.cell.data is not None
        wide = self._widened(self.cell.data)
        self.packing.wide = weakref.ref(wide)
        bound = Bound.of(placeholder, wide, passing=True)
        weakref.finalize(
            bound, _keep_if_written, weakref.ref(self), wide, torch_private.version_of(wide)
        ).atexit = False
        return bound

    def unpack(self, wide: torch.Tensor | None = None) -> torch.Tensor:
        """Become an ordinary weight with these bytes, which stay on the device while the returned view lives."""
        with self.home().lock:
            if not self.packing:
                return self.load()
            wide, cell = self.load() if wide is None else wide, self.packing.cell
            view = wide.detach()
            self._end_packing()
            cell.hold(wide, borrowed=True)
            slots, self.slots = self.slots, []  # The placeholders stay as they are: only the weight changes cells.
            try:
                self.home().replace(self, view, cell)
            finally:
                self.slots = slots
            return view

    def _end_packing(self) -> None:
        self.value_cell.held, self.value_cell.keeper = None, nobody
        self.packing = None

    def forget_views(self) -> None:
        for slot in self.slots:
            slot.bound = None

    def origin(self) -> Origin | None:
        return self.cell.source if self.cell.host is None else self.cell.host

    def size(self) -> WeightSize:
        nbytes, source = self.cell.nbytes, self.cell.source
        leaves = [leaf.nbytes for leaf in source.leaves()] if source else [nbytes]
        scratch = 0 if source is None or isinstance(source, Stored) else room_for([nbytes])
        widened = room_for([self.value_cell.nbytes]) if self.packing else 0
        return WeightSize(self.name, nbytes, sum(leaves), room_for(leaves), scratch, source is not None, widened)


def _keep_if_written(reference: Callable[[], Weight | None], wide: torch.Tensor, version: int) -> None:
    """A block may write to its own weight."""
    if torch_private.version_of(wide) != version and (weight := reference()) and weight.packing and weight.home():
        with weight.home().lock:
            if weight.cell.keeper() is weight:
                view = weight.unpack(wide)
                weight.cell.changed()
                del view


def placeholder_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.placeholder if isinstance(tensor, Bound) else tensor
