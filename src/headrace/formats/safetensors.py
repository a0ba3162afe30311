"""The header of a safetensors file, validated once so that nothing later has to doubt an entry.

A file is 8 bytes of header length, that many bytes of JSON, and then the tensors back to back.
"""

import json
import math
from typing import Any

from headrace.errors import CheckpointError
from headrace.formats.messages import DAMAGED, MAX_HEADER_BYTES, MAX_TENSORS, UNFINISHED, bad_tensor, quote
from headrace.tensors.file import Entry, File, Range

MAX_DIMENSIONS = 64
_INT64_LIMIT = 2**63
_LENGTH_BYTES = 8

# The format's name for a dtype: torch's name, and the bytes in one of torch's elements.
_DTYPES = {
    "BOOL": ("bool", 1),
    "U8": ("uint8", 1),
    "U16": ("uint16", 2),
    "U32": ("uint32", 4),
    "U64": ("uint64", 8),
    "I8": ("int8", 1),
    "I16": ("int16", 2),
    "I32": ("int32", 4),
    "I64": ("int64", 8),
    "F4": ("float4_e2m1fn_x2", 1),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F32": ("float32", 4),
    "F64": ("float64", 8),
    "C64": ("complex64", 8),
}

_UNREAD = {b"\x89HDF": "HDF5", b"\x93NUMPY": "a NumPy array", b"\x1f\x8b\x08": "gzip", b"tjgg": "GGML", b"lmgg": "GGML"}


def read_header(file: File) -> tuple[dict[str, Entry], dict[str, str]]:
    """The file's tensors and its metadata. Any fault raises `CheckpointError`."""
    length = _header_length(file)
    raw = file.read(_LENGTH_BYTES, length)
    file.check_unchanged()
    header = _parse(file, raw)
    metadata = _metadata(file, header.pop("__metadata__", None))
    if len(header) > MAX_TENSORS:
        raise _too_many_tensors(file)
    data_start = _LENGTH_BYTES + length
    entries = {name: _entry(file, name, fields, data_start) for name, fields in header.items()}
    _check_layout(file, entries, data_start)
    return entries, metadata


def is_safetensors(start: bytes) -> bool:
    """A valid length can spell another format's magic number (640 spells a pickle's), so ask this first."""
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    return length <= MAX_HEADER_BYTES and start[_LENGTH_BYTES:].lstrip().startswith(b"{")


def _header_length(file: File) -> int:
    start = bytes(file.read(0, min(file.size, 64)))
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if not is_safetensors(start) and (other := _other_content(start)):
        raise CheckpointError(f"{file.name}: {other}")
    if length > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"{file.name}: the header claims {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}. "
            "This is not a safetensors file, or it is damaged: download or save it again."
        )
    if _LENGTH_BYTES + length > file.size:
        raise CheckpointError(f"{file.name}: the file ends inside its header, after {file.size:,} bytes. {UNFINISHED}")
    return length


def _other_content(start: bytes) -> str | None:
    """What a file that begins like this is instead of safetensors, and what to do about it."""
    if not start:
        return f"the file is empty. {UNFINISHED}"
    if start.startswith(b"version https://git-lfs"):
        return "this is a git-lfs pointer, not the weights. Run `git lfs pull` in its repository."
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "this is an HTML or XML page, not the weights. Log in if needed, and download from the direct link."
    for magic, kind in _UNREAD.items():
        if start.startswith(magic):
            return f"this is {kind}, a format that headrace does not read. Use safetensors, GGUF or torch.save."
    if len(start) < _LENGTH_BYTES:
        return f"the file ends inside its header, after {len(start)} bytes. {UNFINISHED}"
    if not any(start):
        return f"the file begins with nothing but zeros. {UNFINISHED}"
    return None


def _too_many_tensors(file: File) -> CheckpointError:
    return CheckpointError(f"{file.name}: the header lists more than {MAX_TENSORS:,} tensors. Save it in shards.")


def _parse(file: File, raw: bytearray) -> dict[str, Any]:
    objects_left = MAX_TENSORS + 2  # The header itself and its metadata are objects too.

    def to_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        nonlocal objects_left
        objects_left -= 1
        if objects_left < 0:
            raise _too_many_tensors(file)
        result = {}
        for key, value in pairs:
            if key in result:
                raise CheckpointError(f"{file.name}: the header has {quote(key)} twice. {DAMAGED}")
            result[key] = value
        return result

    try:
        header = json.loads(raw.decode(), object_pairs_hook=to_dict)
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{file.name}: the header is not UTF-8 text. {DAMAGED}") from error
    except RecursionError as error:
        raise CheckpointError(f"{file.name}: the header is nested too deeply. {DAMAGED}") from error
    except ValueError as error:
        raise CheckpointError(f"{file.name}: the header is not valid JSON ({error}). {DAMAGED}") from error
    if not isinstance(header, dict):
        raise CheckpointError(f"{file.name}: the header is not a JSON object. {DAMAGED}")
    return header


def _metadata(file: File, metadata: object) -> dict[str, str]:
    if metadata is None:
        return {}
    if not isinstance(metadata, dict) or not all(_is_text(key) and _is_text(text) for key, text in metadata.items()):
        raise CheckpointError(f"{file.name}: the metadata {quote(metadata)} is not a table of strings. {DAMAGED}")
    return metadata


def _is_text(value: object) -> bool:
    """JSON can spell half a surrogate pair, which can be neither printed nor saved."""
    return isinstance(value, str) and (value.isascii() or not any("\ud800" <= char <= "\udfff" for char in value))


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < _INT64_LIMIT for value in values)


def _entry(file: File, name: str, fields: object, data_start: int) -> Entry:
    if not _is_text(name):
        raise bad_tensor(file, name, "has a name that is not valid Unicode")
    if not isinstance(fields, dict) or not fields.keys() >= {"dtype", "shape", "data_offsets"}:
        raise bad_tensor(file, name, "needs a dtype, a shape and data_offsets")
    code, shape, offsets = fields["dtype"], fields["shape"], fields["data_offsets"]

    if not isinstance(code, str) or code not in _DTYPES:
        raise bad_tensor(file, name, f"has the unknown dtype {quote(code)}", f"Save it as one of {', '.join(_DTYPES)}.")
    dtype, itemsize = _DTYPES[code]

    # Zeros are left out of the product because the strides of an empty tensor must fit in 64 bits too.
    if not _are_counts(shape) or len(shape) > MAX_DIMENSIONS or math.prod(filter(None, shape)) >= _INT64_LIMIT:
        raise bad_tensor(file, name, f"has the impossible shape {quote(shape)}")
    if code == "F4":  # The file counts 4-bit values, and torch counts pairs of them.
        if not shape or shape[-1] % 2:
            raise bad_tensor(file, name, f"is F4 with the shape {quote(shape)}, whose rows are not whole bytes")
        shape = [*shape[:-1], shape[-1] // 2]

    if not _are_counts(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise bad_tensor(file, name, f"has the impossible offsets {quote(offsets)}")
    nbytes, needed = offsets[1] - offsets[0], math.prod(shape) * itemsize
    if nbytes != needed:
        raise bad_tensor(file, name, f"has {nbytes:,} bytes, but {code} of shape {quote(shape)} takes {needed:,}")
    if (end := data_start + offsets[1]) > file.size:
        raise bad_tensor(file, name, f"ends at byte {end:,}, but the file has only {file.size:,}", UNFINISHED)
    return Entry(dtype, tuple(shape), Range(file, data_start + offsets[0], nbytes))


def _check_layout(file: File, entries: dict[str, Entry], data_start: int) -> None:
    """Every byte belongs to exactly one tensor. Spare bytes are how a wrongly resumed download shows."""
    spans = sorted((entry.range.offset, entry.range.nbytes, name) for name, entry in entries.items())
    position, previous = data_start, ""
    for offset, nbytes, name in spans:
        if not nbytes:
            continue
        if offset < position:
            raise bad_tensor(file, name, f"overlaps tensor {quote(previous)}")
        if offset > position:
            raise bad_tensor(file, name, f"follows a gap of {offset - position:,} bytes")
        position, previous = offset + nbytes, name
    if position < file.size:
        raise CheckpointError(f"{file.name}: {file.size - position:,} bytes follow the last tensor. {DAMAGED}")
