"""`torch.cuda.gds`: blocking reads that belong to no stream, and that say nothing if they come back short."""

import ctypes
import os

import torch

from simgpu import memory, streams
from simgpu.ledger import ledger


class GdsFile:
    def __init__(self, filename: str, flags: int) -> None:
        self._file = open(os.open(filename, flags), "rb")  # noqa: SIM115
        if not os.fstat(self._file.fileno()).st_nlink:
            raise RuntimeError("cuFileHandleRegister failed: the file has no path")

    def __del__(self) -> None:
        self._file.close()

    def load_storage(self, storage: torch.UntypedStorage, offset: int = 0) -> None:
        data = os.pread(self._file.fileno(), min(storage.nbytes(), ledger.most_read or storage.nbytes()), offset)
        with ledger.lock:
            (own := streams.Stream(storage.device)).tick()
            memory.touch(storage.data_ptr(), storage.data_ptr() + len(data), True, own, "a read from a file")
            ctypes.memmove(storage.data_ptr(), data, len(data))
            ledger.from_files += len(data)
        own.synchronize()
