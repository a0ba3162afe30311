"""AWQ and GPTQ store a weight's transpose. These turn it back as it is read, still packed, for the usual kernels.

Each function takes all the stored elements, and returns the part from `first` to `last` of the weight's `rows`, in any
dtype and with any strides.
"""

from collections.abc import Callable, Sequence

import torch

from headrace.quantization.packed import aligned
from headrace.tensors.layout import empty_bytes
from headrace.tensors.source import PART, Source, values_at_a_time

_WHOLE_WORDS = 16
"""Rows are made in multiples of this, so that no word is split."""
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""Which of a word's nibbles holds each of its eight outputs."""

Turn = Callable[[torch.Tensor, int, int, int], torch.Tensor]


class Transposed(Source):
    """`rows` of `width` bytes, which `turn` makes from another source."""

    def __init__(
        self, stored: Source, rows: int, turn: Turn | None = None, dtype: torch.dtype = torch.int32, width: int = 0
    ) -> None:
        """Without `turn`, the stored elements of `dtype` are only transposed. Without `width`, the size stays."""
        self.inputs, self.rows, self.turn, self.dtype = (stored,), rows, turn or _elements, dtype
        self.width = width or stored.nbytes // rows
        self.start, self.nbytes = 0, rows * self.width

    def slice(self, start: int, nbytes: int) -> "Transposed | None":
        """A row has bytes all over the stored source, so a slice reads all of that. A large one is not cut up."""
        if 0 < nbytes < self.nbytes and self.inputs[0].nbytes > PART:
            return None
        part = self.over(self.inputs)
        part.start, part.nbytes = self.start + start, nbytes
        return part

    def make(self, out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        is_whole = self.nbytes == self.rows * self.width and not (out.data_ptr() | int(out.storage_offset())) % 4
        whole = out if is_whole else empty_bytes(self.rows * self.width, out.device)
        step = max(values_at_a_time(out.device) * 4 // self.width // _WHOLE_WORDS, 1) * _WHOLE_WORDS
        stored = aligned(inputs[0], self.dtype)
        for first in range(0, self.rows, step):
            last = min(first + step, self.rows)
            turned = self.turn(stored, first, last, self.rows)
            whole[first * self.width : last * self.width].view(turned.dtype).view(turned.shape).copy_(turned)
        if not is_whole:
            out.copy_(whole[self.start : self.start + self.nbytes])


def _elements(stored: torch.Tensor, first: int, last: int, rows: int) -> torch.Tensor:
    return stored.view(-1, rows)[:, first:last].t()


def zeros_of_gptq(stored: torch.Tensor, first: int, last: int, rows: int, bits: int, taken: int) -> torch.Tensor:
    words = stored.view(-1, rows * bits // 32)[:, first * bits // 32 : last * bits // 32]
    return _fields(words + taken, bits).flatten(1).t()


def zeros_of_awq(stored: torch.Tensor, first: int, last: int, rows: int) -> torch.Tensor:
    nibbles = _fields(stored.view(-1, rows // 8)[:, first // 8 : last // 8], 4)
    return torch.stack([nibbles[..., place] for place in _AWQ_ORDER], -1).flatten(1).t()


def codes_of_awq(stored: torch.Tensor, first: int, last: int, rows: int) -> torch.Tensor:
    """The words of eight inputs make a square of nibbles, which three rounds of swaps transpose."""
    squares = stored.view(-1, 8, rows // 8)[:, :, first // 8 : last // 8]
    squares = squares.clone(memory_format=torch.contiguous_format)
    for apart, mask in ((1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF)):
        upper, lower = squares.view(-1, 2, apart * squares.shape[2]).unbind(1)
        swapped = (upper >> 4 * apart).bitwise_xor_(lower).bitwise_and_(mask)
        lower.bitwise_xor_(swapped)
        upper.bitwise_xor_(swapped.bitwise_left_shift_(4 * apart))
    by_nibble = squares.flatten(1).t().contiguous()  # Two plain copies are far quicker than one that does both.
    return by_nibble.view(2, 4, -1, len(squares)).permute(2, 1, 0, 3)


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """A byte for each field of a word, lowest first, in a new last dimension."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts).bitwise_and_((1 << bits) - 1).to(torch.uint8)
