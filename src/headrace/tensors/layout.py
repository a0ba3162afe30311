"""How a tensor lies in a flat run of bytes."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from headrace.backends import has_opaque_addresses
from headrace.torch_private import outside_inference_mode

CPU = torch.device("cpu")
META = torch.device("meta")
LINE = 64
"""Allocations are aligned to this. Where a weight starts within a line changes the last bits of fp32 products."""
PAGE = 4096
"""A direct read needs its address, offset and length aligned to this."""


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE


def runs_of(indexes: Iterable[int]) -> list[tuple[int, int]]:
    """The first index and the length of each run of consecutive ones."""
    runs = [list(run) for _, run in groupby(enumerate(indexes), key=lambda item: item[1] - item[0])]
    return [(run[0][1], len(run)) for run in runs]


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0
    """In elements, as the strides are."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @classmethod
    def row_major(cls, dtype: torch.dtype, shape: Sequence[int]) -> "Layout":
        stride = tuple(max(math.prod(shape[dim + 1 :]), 1) for dim in range(len(shape)))
        return cls(dtype, tuple(shape), stride)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def extent(self) -> tuple[int, int]:
        """The first byte that the tensor touches, and the one after its last."""
        steps = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
        count = steps + 1 if all(self.shape) else 0
        return self.offset * self.dtype.itemsize, (self.offset + count) * self.dtype.itemsize

    def narrow(self, dim: int, start: int, at_most: int) -> "Layout":
        shape = (*self.shape[:dim], min(at_most, self.shape[dim] - start), *self.shape[dim + 1 :])
        return self._replace(shape=shape, offset=self.offset + start * self.stride[dim])

    def t(self) -> "Layout":
        return Layout(self.dtype, self.shape[::-1], self.stride[::-1], self.offset)

    def view(self, data: torch.Tensor) -> torch.Tensor:
        """The tensor, as a view of the bytes `data`."""
        typed = data.view(self.dtype) if data.numel() else data.new_empty(0, dtype=self.dtype)
        return typed.as_strided(self.shape, self.stride, typed.storage_offset() + self.offset)


def window(tensor: torch.Tensor, start: int, nbytes: int) -> torch.Tensor:
    """Bytes of a tensor's storage as a storage of their own, so that what points into them can be told apart."""
    if torch.is_inference_mode_enabled():  # Inference tensors have no version, and other threads cannot fill them.
        with outside_inference_mode():
            return window(tensor, start, nbytes)
    # On MPS an address is only the handle of a buffer, so there the storage has to begin where the buffer does.
    skipped = start if has_opaque_addresses(tensor.device) else 0
    storage = tensor.untyped_storage()[start - skipped : start + nbytes]
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage, skipped, (nbytes,), (1,))


def empty_bytes(nbytes: int, device: torch.device, misalignment: int = 0) -> torch.Tensor:
    """Bytes from torch's allocator, which on the CPU start `misalignment` into a line."""
    misalignment = misalignment if device == CPU else 0
    data = torch.empty(nbytes + misalignment, dtype=torch.uint8, device=device)
    return window(data, misalignment, nbytes) if misalignment else data


def as_memory(data: torch.Tensor) -> memoryview:
    return data.numpy().data
