"""Sees a shortage coming during a pass, on a device where no error would tell of it.

Before each block, what it will allocate is estimated from its inputs. That is taken off the memory that was last seen
to be free, as if none of it came back, and the system is asked again when that runs low or some time has passed.
"""

import time
from collections.abc import Iterable

import torch

from headrace.runtime.model.blocks import Block
from headrace.runtime.policy.activations import Activations, tensors_in
from headrace.runtime.policy.budgets import Budgets

COPIES_OF_INPUT, COPIES_OF_OUTPUT = 8, 3
"""How many a block is taken to hold at once: norms and residuals, and the two halves of an MLP with their product."""
LOOK_EVERY = 0.1
"""In seconds, for what other programs take."""


class Lookout:
    """Activations may use the upper half of the headroom."""

    def __init__(self, budgets: Budgets, activations: Activations) -> None:
        self._budgets, self._activations = budgets, activations
        self._spare, self._next_look = 0, 0.0

    def begin_pass(self) -> None:
        self._next_look = 0.0

    def is_short(self, need: int) -> bool:
        """Whether a block that allocates `need` bytes would leave too little."""
        self._spare -= need
        if self._spare < 0 or time.perf_counter() >= self._next_look:
            free, headroom = self._budgets.free_and_headroom()
            self._spare, self._next_look = free - need - headroom // 2, time.perf_counter() + LOOK_EVERY
            self._activations.sample(need)
        return self._spare < 0

    def missing(self, need: int) -> int:
        """The bytes to free, for all the headroom to be left."""
        free, headroom = self._budgets.free_and_headroom()
        return need + headroom - free


def estimate(blocks: Iterable[Block], arguments: Iterable[object]) -> int:
    """The bytes that a module will allocate, if each row of an input becomes as wide as its weights' widest output."""
    shapes = {slot.placeholder.shape for block in blocks for weight in block.weights for slot in weight.slots}
    inputs = [tensor for tensor in tensors_in(arguments) if tensor.dtype is not torch.bool]
    if values := [tensor for tensor in inputs if tensor.is_floating_point() or tensor.is_complex()]:
        # Integers beside them are masks and positions.
        return int(max(_nbytes(x) * (COPIES_OF_INPUT + COPIES_OF_OUTPUT * _expansion(x, shapes)) for x in values))
    # Indexes, each of which becomes a row. Packed rows are dequantized to fp32.
    row = max((shape[1] for shape in shapes if len(shape) == 2), default=0) * 4
    return max((indexes.numel() for indexes in inputs), default=0) * row * COPIES_OF_OUTPUT


def _expansion(x: torch.Tensor, shapes: set[torch.Size]) -> float:
    """The widest output over the width of `x`, or 0 if no weight takes that width, as with a mask.

    The ratio of one weight's own sides would be far too large for a LoRA or a depthwise convolution.
    """
    matrices = [shape for shape in shapes if len(shape) > 1 and shape[1] > 1]
    last, channels = x.shape[-1:], x.shape[1:2]
    for width in channels + last if x.ndim > 3 else last + channels:
        if any(shape[1] == width for shape in matrices):
            return max(shape[0] for shape in matrices) / width
    return 0


def _nbytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.dtype.itemsize
