"""Files of `torch.save`. The pickle is read by torch's `weights_only` rules, and its tensors stay where they are."""

import io
import pickle
import re
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import torch

from headrace import torch_private
from headrace.errors import CheckpointError
from headrace.formats.messages import DAMAGED, MAX_HEADER_BYTES, MAX_TENSORS, UNFINISHED, bad_tensor, quote
from headrace.tensors.file import File, Range
from headrace.tensors.layout import Layout
from headrace.tensors.subclass import inner_names

ZIP = b"PK\x03\x04"
MAGICS = (ZIP, b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_LEGACY_NUMBER = 0x1950A86A20F9469CFC6C


class Pickled(NamedTuple):
    """A value of a state dict. Its tensors are on `meta`."""

    value: Any
    find: Callable[[torch.Tensor], Range]
    """The bytes from a tensor's first element to its last."""
    versions: dict[str, Any]
    """The `_metadata` of all the file's state dicts, by module."""


class _Storages:
    def __init__(self, file: File) -> None:
        self._file = file
        self.by_key: dict[str, torch.UntypedStorage] = {}
        self.sizes: dict[str, int] = {}
        self.offsets: dict[str, int] = {}
        self._keys: dict[int, str] = {}

    def load(self, reference: tuple[Any, ...]) -> Any:
        _, kind, key, _, count, *view = reference
        if any(view):
            raise ValueError("it has views of storages, as torch wrote before 0.4")
        dtype = getattr(kind, "dtype", torch.uint8)
        if key not in self.by_key:
            self.sizes[key] = count * dtype.itemsize
            storage = self.by_key[key] = torch.UntypedStorage(self.sizes[key], device="meta")
            self._keys[torch_private.storage_identity(storage)] = key
        return torch_private.typed_storage(self.by_key[key], dtype)

    def find(self, tensor: torch.Tensor) -> Range:
        key = self._keys[torch_private.storage_identity(tensor.untyped_storage())]
        start, end = Layout.of(tensor).extent
        if end > self.sizes[key] and end > start:
            raise ValueError("a tensor reaches beyond its storage")
        return Range(self._file, self.offsets[key] + start, end - start)


def read_header(file: File, whole: bool = False) -> tuple[dict[str, Pickled], dict[str, Any]]:
    """The tensors, with the keys of nested dicts joined by dots, and the numbers and strings that lie beside them.

    A `state_dict` entry stands for the file, unless the `whole` is asked for.
    """
    storages = _Storages(file)
    entries: dict[str, Pickled] = {}
    versions: dict[str, Any] = {}
    try:
        with open(file.fd, "rb", closefd=False) as stream:
            top = (_read_zip if file.read(0, 4) == ZIP else _read_legacy)(stream, storages)
        if not isinstance(top, Mapping):
            raise CheckpointError(f"{file.name}: it holds a {type(top).__name__}. Save a state dict instead.")
        state = top["state_dict"] if isinstance(top.get("state_dict"), Mapping) and not whole else top
        for name, value in _flatten(state, "", versions):
            if name in entries or len(entries) >= MAX_TENSORS:
                raise bad_tensor(file, name, f"is listed twice, or among more than {MAX_TENSORS:,}")
            entries[name] = Pickled(value, storages.find, versions)
            _check(file, name, value, storages)
    except CheckpointError:
        raise
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        raise _refusal(file, error) from error
    file.check_unchanged()
    return entries, {str(key): value for key, value in top.items() if isinstance(value, str | int | float)}


def _refusal(file: File, error: Exception) -> CheckpointError:
    if isinstance(error, pickle.UnpicklingError):
        named = re.search(r"GLOBAL (\S+)", str(error))
        return CheckpointError(
            f"{file.name}: this pickle needs {quote(named[1]) if named else 'more than weights_only loading allows'}, "
            "and headrace runs no code from files. Save only the state dict with torch.save, or as safetensors. "
            "Allow a class that you trust with torch.serialization.add_safe_globals. "
            "For a quantized checkpoint, import its library first."
        )
    fix = UNFINISHED if isinstance(error, zipfile.BadZipFile | EOFError) else DAMAGED
    return CheckpointError(f"{file.name}: not readable as a file of torch.save ({quote(str(error))}). {fix}")


def _read_zip(stream: BinaryIO, storages: _Storages) -> Any:
    archive = zipfile.ZipFile(stream)
    records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "constants.pkl" in records:
        raise pickle.UnpicklingError("GLOBAL TorchScript")

    def offset(name: str, nbytes: int) -> int:
        info = records[name]
        if info.compress_type != zipfile.ZIP_STORED or info.file_size != nbytes:
            raise ValueError(f"the record {name} is compressed, or has the wrong size")
        stream.seek(info.header_offset)
        magic, *lengths = struct.unpack("<4s22xHH", stream.read(30))
        if magic != ZIP:
            raise ValueError(f"the record {name} is not where it should be")
        return int(info.header_offset + 30 + sum(lengths))

    def read(name: str) -> bytes:
        nbytes = min(records[name].file_size, MAX_HEADER_BYTES)
        stream.seek(offset(name, nbytes))
        return stream.read(nbytes)

    if "byteorder" in records and read("byteorder") != b"little":
        raise ValueError("it is big-endian")
    top = torch_private.unpickle_weights(io.BytesIO(read("data.pkl")), storages.load)
    storages.offsets = {key: offset(f"data/{key}", nbytes) for key, nbytes in storages.sizes.items()}
    return top


def _read_legacy(stream: BinaryIO, storages: _Storages) -> Any:
    """Five pickles, and then each storage after its length."""
    stream.seek(0)
    if torch_private.unpickle_weights(stream, storages.load) != _LEGACY_NUMBER:
        raise ValueError("it is some other pickle")
    _, system, top, keys = (torch_private.unpickle_weights(stream, storages.load) for _ in range(4))
    if not system["little_endian"]:
        raise ValueError("it is big-endian")
    end = stream.tell()
    for key in keys:
        storages.offsets[key] = end + 8
        end += 8 + storages.sizes[key]
    if end > stream.seek(0, io.SEEK_END):
        raise EOFError("the file ends too early")
    return top


def _flatten(state: Mapping[Any, Any], prefix: str, versions: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for module, metadata in (getattr(state, "_metadata", None) or {}).items():
        versions[f"{prefix}{module}".removesuffix(".")] = dict(metadata)
    for key, value in state.items():
        if isinstance(value, torch.Tensor) or str(key).endswith("_extra_state"):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.", versions)


def _check(file: File, name: str, value: Any, storages: _Storages) -> None:
    for tensor in torch_private.tree_leaves(value):
        if names := inner_names(tensor):
            _check(file, name, [getattr(tensor, inner) for inner in names], storages)
        elif isinstance(tensor, torch.Tensor):
            if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
                raise bad_tensor(file, name, "is sparse, conjugate or of a torch.ao dtype", "Save it as a dense one.")
            storages.find(tensor)
