"""AWQ and GPTQ store a weight's transpose. These turn it back as it is read, still packed, for the usual kernels.

Each function takes all the stored bytes, and returns those from `first` to `last` of the weight's `rows`.
"""

from collections.abc import Callable, Sequence

import torch

from headrace.tensors.source import PART, Source, values_at_a_time

_WHOLE_WORDS = 16
"""Rows are made in multiples of this, so that no word is split."""
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
"""Which of a word's nibbles holds each of its eight outputs."""


class Transposed(Source):
    """`rows` of `width` bytes, which `make_rows` makes from another source."""

    def __init__(
        self, stored: Source, make_rows: Callable[[torch.Tensor, int, int, int], torch.Tensor], rows: int, width: int
    ) -> None:
        self.inputs, self.make_rows, self.rows, self.width = (stored,), make_rows, rows, width
        self.start, self.nbytes = 0, rows * width

    def slice(self, start: int, nbytes: int) -> "Transposed | None":
        """A row has bytes all over the stored source, so a slice reads all of that. A large one is not cut up."""
        if 0 < nbytes < self.nbytes and self.inputs[0].nbytes > PART:
            return None
        part = self.over(self.inputs)
        part.start, part.nbytes = self.start + start, nbytes
        return part

    def make(self, out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        stored, end = inputs[0], self.start + self.nbytes
        stored = stored.clone() if (stored.data_ptr() | int(stored.storage_offset())) % 8 else stored
        step = max(values_at_a_time(out.device) // self.width // _WHOLE_WORDS, 1) * _WHOLE_WORDS
        for first in range(self.start // self.width // _WHOLE_WORDS * _WHOLE_WORDS, -(-end // self.width), step):
            made = self.make_rows(stored, first, min(first + step, self.rows), self.rows).reshape(-1).view(torch.uint8)
            at = first * self.width
            wanted = made[max(self.start - at, 0) : end - at]
            out[max(at - self.start, 0) :][: len(wanted)].copy_(wanted)


def elements(stored: torch.Tensor, first: int, last: int, rows: int, dtype: torch.dtype) -> torch.Tensor:
    return stored.view(dtype).view(-1, rows)[:, first:last].t().clone(memory_format=torch.contiguous_format)


def zeros_of_gptq(stored: torch.Tensor, first: int, last: int, rows: int, bits: int, less_one: bool) -> torch.Tensor:
    words = stored.view(torch.int32).view(-1, rows * bits // 32)[:, first * bits // 32 : last * bits // 32]
    if less_one:  # The ones were taken from whole words, so a zero point of 0 has borrowed from its neighbour.
        words = words + 0xFFFFFFFF // ((1 << bits) - 1)
    return _fields(words, bits).flatten(1).t().contiguous()


def zeros_of_awq(stored: torch.Tensor, first: int, last: int, rows: int) -> torch.Tensor:
    nibbles = _fields(stored.view(torch.int32).view(-1, rows // 8)[:, first // 8 : last // 8], 4)
    return torch.stack([nibbles[..., place] for place in _AWQ_ORDER], -1).flatten(1).t().contiguous()


def codes_of_awq(stored: torch.Tensor, first: int, last: int, rows: int) -> torch.Tensor:
    """The words of eight inputs make a square of nibbles, which three rounds of swaps transpose."""
    squares = stored.view(torch.int32).view(-1, 8, rows // 8)[:, :, first // 8 : last // 8]
    squares = squares.clone(memory_format=torch.contiguous_format)
    for apart, mask in ((1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF)):
        upper, lower = squares.view(-1, 2, apart * squares.shape[2]).unbind(1)
        swapped = (upper >> 4 * apart).bitwise_xor_(lower).bitwise_and_(mask)
        lower.bitwise_xor_(swapped)
        upper.bitwise_xor_(swapped.bitwise_left_shift_(4 * apart))
    return squares.view(len(squares), 2, 4, -1).permute(3, 2, 1, 0).contiguous()


def _fields(words: torch.Tensor, bits: int) -> torch.Tensor:
    """A byte for each field of a word, lowest first, in a new last dimension."""
    shifts = torch.arange(0, 32, bits, dtype=torch.int32, device=words.device)
    return (words[..., None] >> shifts).bitwise_and_((1 << bits) - 1).to(torch.uint8)
