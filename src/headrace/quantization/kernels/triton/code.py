"""Straight-line Triton code, with wide loads and stores, and integers that stay inside their words.

Every tensor in it is [rows, lanes], or broadcasts to that, so an operation is what one thread does for each row.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

WIDEST = 16
"""The most bytes that a thread loads or stores at once."""
TYPES = {torch.float32: "tl.float32", torch.float16: "tl.float16", torch.bfloat16: "tl.bfloat16"}


class Bits(NamedTuple):
    """The integer `((word >> shift) % 2**width << place) + bias`.

    Work on the whole word is written once and serves all of its fields, so a field is taken out as late as can be.
    """

    word: str
    shift: int
    width: int
    place: int = 0
    bias: int = 0


Value = int | float | str | Bits
"""A number, a variable's name, or a field."""


class Place(NamedTuple):
    """The address `base + alignment * sum(steps)`. `base` is a scalar, and a multiple of `alignment` too."""

    base: str
    alignment: int
    steps: tuple[str, ...]


class Code:
    """A kernel's lines. The kernel must define `zero`: an int32 whose value the compiler cannot know."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}

    def let(self, text: str) -> str:
        """A variable with this value. The same text gives the same variable."""
        if text not in self._names:
            self._names[text] = f"v{len(self._names)}"
            self.lines.append(f"{self._names[text]} = {text}")
        return self._names[text]

    def text(self, value: Value) -> str:
        if isinstance(value, float):  # A literal that is subnormal in fp32 would be taken for an fp64.
            return self.as_float(self.let(f"tl.full([1, 1], {_float_bits(value)}, tl.int32)"))
        if not isinstance(value, Bits):
            return str(value)
        name = self.masked(self.shifted(value.word, value.shift - value.place), (1 << value.width) - 1 << value.place)
        return self.let(f"{name} + {value.bias}") if value.bias else name

    def shifted(self, word: str, right: int) -> str:
        return self.let(f"{word} {'>>' if right > 0 else '<<'} {abs(right)}") if right else word

    def masked(self, word: str, mask: int) -> str:
        return self.let(f"{word} & {_signed(mask)}")

    def as_float(self, word: str) -> str:
        return self.let(f"{word}.to(tl.float32, bitcast=True)")

    def field(self, value: Value, width: int) -> Bits:
        """The low bits of any integer."""
        if isinstance(value, Bits) and not (value.place or value.bias) and value.width >= width:
            return value._replace(width=width)
        return Bits(self.text(value), 0, width)

    def merged(self, low: Bits, high: Bits) -> Bits:
        """`low | high`, where that fits a byte. The other bytes of the words get the same treatment."""
        byte = low.shift // 8 * 8
        parts = [
            self.masked(
                self.shifted(part.word, part.shift - part.place - byte),
                ((1 << part.width) - 1 << part.place) * 0x01010101,
            )
            for part in (low, high)
        ]
        return Bits(self.let(" | ".join(parts)), byte, max(part.width + part.place for part in (low, high)))

    def to_float(self, value: Value) -> str:
        """A short field becomes the mantissa of a power of two, which is subtracted. A conversion is slower."""
        if not isinstance(value, Bits) or value.place or value.width > 8 or abs(value.bias) > 256:
            return self.let(f"{self.text(value)}.to(tl.float32)")
        down = 12 if value.shift + value.width > 23 else 0
        shift = value.shift - down
        power = 2.0 ** (23 - shift)
        exponent = self.let(f"zero + {_float_bits(power)}")  # In a register, one instruction masks and merges.
        bits = self.masked(self.shifted(value.word, down), (1 << value.width) - 1 << shift)
        return self.let(f"({bits} | {exponent}).to(tl.float32, bitcast=True) - {power - value.bias}")

    def bitcast(self, value: Value, dtype: torch.dtype) -> str:
        """The float with these bits, as fp32. Only new GPUs have fp8 types, so those pass through fp16."""
        if dtype == torch.float32:
            return self.as_float(self.text(value))
        word, shift, *_ = self.field(value, 8 * dtype.itemsize)
        if dtype == torch.bfloat16:
            return self.as_float(self.masked(self.shifted(word, shift - 16), 0xFFFF0000))
        if dtype == torch.float16:
            return self.let(f"{self.shifted(word, shift)}.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)")
        # Two codes at a time: this one, and the one that is 16 bits away.
        tops, half = self.shifted(word, shift % 16 - 8), shift // 16 * 16
        if dtype == torch.float8_e5m2:
            return self.bitcast(Bits(self.masked(tops, 0xFF00FF00), half, 16), torch.float16)
        sizes = self.masked(self.shifted(word, shift % 16 - 7), 0x3F803F80)
        nans = f"({sizes} + 0x00800080) & 0x40004000"  # Only all ones carry into the top of the exponent.
        halves = self.let(f"{sizes} | {self.masked(tops, 0x80008000)} | {nans}")
        return self.let(f"{self.bitcast(Bits(halves, half, 16), torch.float16)} * 256.0")

    def pointer(self, place: Place, kind: str, size: int, offset: int) -> str:
        """To elements of `size` bytes, `offset` bytes after the place."""
        base = self.let(f"tl.multiple_of({place.base}.to(tl.pointer_type({kind})), {place.alignment})")
        steps = "".join(f" + {step} * {place.alignment // size}" for step in place.steps)
        return self.let(f"{self.let(f'{base} + tl.full([1, 1], 0, tl.int32){steps}')} + {offset // size}")

    def load(self, place: Place, offset: int, size: int) -> Value:
        """The integer of `size` bytes at `offset`. All the aligned bytes around it are loaded, and must exist."""
        piece = min(place.alignment, 4)
        if offset % piece + size > piece:
            half = size // 2
            low, high = (self.text(self.load(place, at, half)) for at in (offset, offset + half))
            whole = self.let(f"{low} | {high} << {8 * half}")
            return whole if size == 4 else Bits(whole, 0, 8 * size)
        start, within = offset - offset % place.alignment, offset % place.alignment
        pointer = self.pointer(place, "tl.int32" if piece == 4 else f"tl.uint{8 * piece}", piece, start)
        if (count := place.alignment // piece) == 1:
            word = self.let(_turned(f"tl.load({_turned(pointer)})") + ".to(tl.int32)")
        else:
            word = self.let(_turned(f"tl.load({_adjacent(pointer, count)})", 2))
            if count == 4:
                word = self.let(f"tl.split(tl.reshape({word}, {word}.shape[0], {word}.shape[1], 2, 2))")
                word = self.let(f"{word}[{within // 4 % 2}]")
            word = self.let(f"{self.let(f'tl.split({word})')}[{within // (2 * count)}]")
        return word if size == 4 else Bits(word, offset % piece * 8, 8 * size)

    def store(self, place: Place, offset: int, values: Sequence[str], dtype: torch.dtype) -> None:
        """fp32 values, rounded to `dtype`, as adjacent elements. They fill the place's alignment."""
        pointer = self.pointer(place, TYPES[dtype], dtype.itemsize, offset)
        values, count = [self.let(f"tl.broadcast({value}, {pointer})[0]") for value in values], len(values)
        while half := len(values) // 2:  # The last join makes the innermost dimension.
            values = [self.let(f"tl.join({a}, {b})") for a, b in zip(values[:half], values[half:], strict=True)]
        joined = f"tl.reshape({values[0]}, {pointer}.shape[0], {pointer}.shape[1], {count}).to({TYPES[dtype]})"
        self.lines.append(f"tl.store({_adjacent(pointer, count)}, {_turned(joined, 2)})")


def _turned(tensor: str, *inner: int) -> str:
    """Puts the lanes in the dimension over which Triton spreads the threads of a load or a store, or puts them back."""
    return f"tl.permute({', '.join([tensor, '1 - SPREAD', 'SPREAD', *map(str, inner)])})"


def _adjacent(pointer: str, count: int) -> str:
    return f"{_turned(pointer)}[:, :, None] + tl.arange(0, {count})[None, None, :]"


def _float_bits(value: float) -> int:
    return int(struct.unpack("<i", struct.pack("<f", value))[0])


def _signed(mask: int) -> int:
    return (mask + 2**31) % 2**32 - 2**31
