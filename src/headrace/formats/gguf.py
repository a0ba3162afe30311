"""The header of a GGUF file: typed metadata, a list of tensors, and then their bytes, aligned."""

import math
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headrace.errors import CheckpointError
from headrace.formats.messages import DAMAGED, MAX_HEADER_BYTES, MAX_TENSORS, UNFINISHED, bad_tensor, quote
from headrace.quantization.ggml import FORMATS
from headrace.tensors.file import Entry, File, Range

MAGIC = b"GGUF"

# By type number. A dash marks one that is no longer in use.
_TYPES = """F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL
IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - TQ1_0 TQ2_0 - - - MXFP4 NVFP4 Q1_0 Q2_0 F8_E4M3"""
_TYPE_NAMES = {number: name for number, name in enumerate(_TYPES.split()) if name != "-"}
HALVES = {"F16": "float16", "BF16": "bfloat16"}
_PLAIN = {"F32": "float32", "F64": "float64", "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64"}
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PART_NAME = re.compile(r"-\d{5}-of-(\d{5})(?=\.[^./]*$)")


class _Cursor:
    def __init__(self, file: File) -> None:
        self.file, self.at, self._data = file, 0, bytearray()

    def fault(self, cause: str, fix: str = DAMAGED) -> CheckpointError:
        return CheckpointError(f"{self.file.name}: the GGUF header {cause}. {fix}")

    def take(self, nbytes: int) -> bytearray:
        start, self.at = self.at, self.at + nbytes
        if self.at > (have := len(self._data)):
            if self.at > MAX_HEADER_BYTES:
                raise self.fault(f"claims more than {MAX_HEADER_BYTES:,} bytes")
            if self.at > self.file.size:
                raise self.fault("is cut off", UNFINISHED)
            ahead = max(have, 1 << 18)  # Doubling keeps the requests few where the file is on a server.
            self._data += self.file.read(have, min(self.at + ahead, self.file.size) - have)
        return self._data[start : self.at]

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"<{count}{code}", data)

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def texts(self, count: int) -> list[str]:
        """A vocabulary has half a million, so those that have been read already are cut out without more calls."""
        found, data, at = [], self._data, self.at
        for _ in range(count):
            end = at + 8 + int.from_bytes(data[at : at + 8], "little")
            if end <= len(data):
                found.append(data[at + 8 : end].decode(errors="replace"))
            else:
                self.at = at
                found.append(self.text())
                end = self.at
            at = end
        self.at = at
        return found

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.number(_NUMBERS[kind])
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY or depth > 8:
            raise self.fault(f"has a value of the unknown type {kind}")
        kind, count = self.number("I"), self.number("Q")
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[kind], count))
        return self.texts(count) if kind == _STRING else [self.value(kind, depth + 1) for _ in range(count)]


def read_header(file: File) -> tuple[dict[str, Entry], dict[str, Any]]:
    """The tensors and metadata of a file and of its other parts. Packed entries have GGUF's name for their dtype."""
    own = read_part(file)
    count, path = own[1].get("split.count"), Path(file.name)
    if not isinstance(count, int) or count < 2:
        return own
    if not _PART_NAME.search(path.name):
        raise CheckpointError(f"{path}: this is one of {count} parts. Give them their names back: *-00001-of-*.gguf.")
    return merged([own if name == path.name else read_part(File(path.with_name(name))) for name in parts_of(path.name)])


def parts_of(name: str) -> list[str]:
    """The names of all the parts that a file of this name is one of."""
    found = _PART_NAME.search(name)
    numbers = range(1, int(found[1]) + 1) if found else ()
    return [_PART_NAME.sub(rf"-{number:05}-of-\1", name) for number in numbers] or [name]


def merged(parts: Sequence[tuple[dict[str, Entry], dict[str, Any]]]) -> tuple[dict[str, Entry], dict[str, Any]]:
    """The first part has the model's metadata."""
    return {name: entry for entries, _ in parts for name, entry in entries.items()}, parts[0][1]


def read_part(file: File) -> tuple[dict[str, Entry], dict[str, Any]]:
    cursor = _Cursor(file)
    cursor.take(len(MAGIC))
    if (version := cursor.number("I")) not in (2, 3):
        raise cursor.fault(f"has version {version}", "Only little-endian files of versions 2 and 3 are read.")
    tensors, keys = cursor.numbers("Q", 2)
    if max(tensors, keys) > MAX_TENSORS:
        raise cursor.fault(f"lists more than {MAX_TENSORS:,} entries")
    metadata = {cursor.text(): cursor.value(cursor.number("I")) for _ in range(keys)}
    listed = [
        (cursor.text(), cursor.numbers("Q", cursor.number("I"))[::-1], cursor.number("I"), cursor.number("Q"))
        for _ in range(tensors)
    ]
    file.check_unchanged()
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise cursor.fault(f"has the alignment {quote(alignment)}")
    start = -(-cursor.at // alignment) * alignment
    entries: dict[str, Entry] = {}
    end = start
    for name, shape, kind, offset in sorted(listed, key=lambda tensor: tensor[3]):
        if name in entries or start + offset < end:
            raise bad_tensor(file, name, "is listed twice, or overlaps another")
        entries[name] = _entry(file, name, shape, kind, start + offset, metadata.get(f"comfy.gguf.orig_shape.{name}"))
        end = start + offset + entries[name].range.nbytes
    return entries, metadata


def _entry(file: File, name: str, shape: tuple[int, ...], kind: int, offset: int, original: Any) -> Entry:
    """`original` is the shape of a tensor that was reshaped to fill whole blocks."""
    code = _TYPE_NAMES.get(kind, f"number {kind}")
    if code in FORMATS:
        values, size, _ = FORMATS[code]
    elif code in _PLAIN or code in HALVES:
        values, size = 1, int(code.lstrip("BFI")) // 8
    else:
        known = ", ".join([*HALVES, *FORMATS])
        raise bad_tensor(file, name, f"has the GGUF type {code}, which is not read", f"Use a file of {known}.")
    if len(shape) > 8 or not all(shape) or (shape[-1] if shape else 1) % values:
        raise bad_tensor(file, name, f"is {code} of the impossible shape {quote(shape)}")
    nbytes = math.prod(shape) // values * size
    if offset + nbytes > file.size:
        raise bad_tensor(
            file, name, f"ends at byte {offset + nbytes:,}, but the file has only {file.size:,}", UNFINISHED
        )
    if original is not None:
        sizes = isinstance(original, list) and all(type(size) is int and size > 0 for size in original)
        if not sizes or math.prod(original) != math.prod(shape):
            raise bad_tensor(file, name, f"cannot have had the shape {quote(original)}")
        shape = tuple(original)
    return Entry(_PLAIN.get(code, code), shape, Range(file, offset, nbytes))
