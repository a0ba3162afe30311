"""GPUDirect Storage: reads from a file into a GPU's memory, through `torch.cuda.gds`."""

import os
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from headrace.errors import CheckpointError, OptionError
from headrace.tensors.file import File
from headrace.tensors.layout import window

TAIL = 16

_handles: weakref.WeakKeyDictionary[File, Any] = weakref.WeakKeyDictionary()
_local = threading.local()


def require(device: torch.device) -> None:
    if sys.platform != "linux" or not hasattr(torch.get_device_module(device), "gds"):
        raise OptionError(f"reader='gds' needs Linux and a CUDA device, not {device} on {sys.platform}. Use 'auto'.")


def register(files: Iterable[File], device: torch.device) -> None:
    for file in files:
        if file.has_name and file not in _handles:
            api: Any = torch.get_device_module(device)
            try:  # Not by name, which may be another file's by now.
                with api.device(device):
                    _handles[file] = api.gds.GdsFile(f"/proc/self/fd/{file.fd}", os.O_RDONLY)
            except (RuntimeError, OSError) as error:
                raise OptionError(
                    f"reader='gds' cannot read {file.name} ({error}). It needs a PyTorch built with cuFile, and a "
                    "file system that cuFile knows, such as ext4 or XFS; in a container, also /run/udev. "
                    "cufile.log has the details. Use reader='auto'."
                ) from error


def read(file: File, offset: int, out: torch.Tensor) -> None:
    """Fill `out`, which nothing else is using, and wait for it.

    torch does not tell of a short read. So the last bytes are made wrong beforehand, and must be right afterwards.
    """
    register([file], out.device)
    api: Any = torch.get_device_module(out.device)
    streams, end = vars(_local).setdefault("streams", {}), out[-TAIL:]
    with api.device(out.device), api.stream(streams.get(out.device) or streams.setdefault(out.device, api.Stream())):
        # cuFile refuses spill files and deleted ones, so those go through RAM, a piece at a time.
        if not file.has_name:
            out.copy_(_bytes(file, offset, len(out)))
            return
        end.copy_(~(expected := _bytes(file, offset + len(out) - len(end), len(end))))
        try:
            _handles[file].load_storage(window(out, int(out.storage_offset()), len(out)).untyped_storage(), offset)
        except RuntimeError as error:
            raise CheckpointError(f"{file.name}: reading failed ({error}).") from error
        if not torch.equal(end.cpu(), expected):
            file.check_unchanged()
            raise CheckpointError(f"{file.name}: a read by GPUDirect Storage came back short. Use reader='auto'.")


def _bytes(file: File, offset: int, nbytes: int) -> torch.Tensor:
    return torch.frombuffer(file.read(offset, nbytes), dtype=torch.uint8)
