"""The tensors that an adapter adds to a stack of experts, as they were when the sum was asked for.

The sum is computed later, an expert at a time, and an optimizer may have changed them by then. A LoRA has factors for
every expert, so copying them in each call would move far more bytes than the few picked experts need. Those of a
parameter are therefore copied only if the sum outlives its pass, as one that is saved for backward does.
"""

import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import nn

from headrace import torch_private
from headrace.errors import HeadraceError
from headrace.tensors.lazy import real

_not_copied: "deque[weakref.ref[Delta]]" = deque()


class Delta:
    def __init__(self, tensor: torch.Tensor) -> None:
        base, self._values = torch_private.base_of(tensor), real(tensor).detach()
        base = tensor if base is None else base
        self._shared_with: tuple[torch.Tensor, int] | None = None
        """The parameter whose memory holds the values, and its version."""
        if type(base) is nn.Parameter and not (base.is_inference() or torch_private.in_backward()):
            self._shared_with = base, torch_private.version_of(base)
            _not_copied.append(weakref.ref(self))
        else:
            self._values = self._values.clone()

    def of_expert(self, row: int) -> torch.Tensor:
        if not self._is_unchanged():
            raise HeadraceError(
                "A parameter was added to a stack of experts, and changed in place in the same call, before the sum "
                "was used. Add a clone() of it instead."
            )
        return self._values[row : row + 1]

    def _is_unchanged(self) -> bool:
        shared_with = self._shared_with
        return shared_with is None or torch_private.version_of(shared_with[0]) == shared_with[1]

    def copy(self) -> None:
        if self._is_unchanged():
            self._values, self._shared_with = self._values.clone(), None


@torch_private.never_compiled
def end_pass() -> None:
    """Copies the deltas of all the sums that are still alive."""
    with suppress(IndexError):  # Another thread's pass may end at the same time.
        while _not_copied:
            if delta := _not_copied.pop()():
                delta.copy()
