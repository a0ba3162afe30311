"""Reads weights into memory of their own: at loading, and when a budget grows."""

from collections.abc import Callable, Iterator, Sequence

import torch

from headrace.backends import Backend
from headrace.tensors.source import Stored
from headrace.tensors.storage import LazyStorage
from headrace.transfer import background
from headrace.transfer.batch import offset_in_page
from headrace.transfer.ledger import Ledger

ReadInto = Callable[[Sequence[tuple[Stored, torch.Tensor]]], None]


def start_loading(storages: Sequence[LazyStorage], backend: Backend, ledger: Ledger, reader: str) -> None:
    """Have the CPU's storages read in the background, in this order, if their bytes lie in files as they are."""
    direct = {storage: source for storage in storages if (source := _direct_source(storage))}
    wanted = [(one, ledger.on_device(backend, one.nbytes, offset_in_page(one, exact=True))) for one in direct.values()]
    for storage, arrival in zip(direct, background.begin(wanted, backend, ledger, reader), strict=True):
        storage.start_loading(arrival)


def fetch(
    storages: Sequence[LazyStorage], backend: Backend, ledger: Ledger, read_into: ReadInto, on_host: bool
) -> Iterator[tuple[LazyStorage, torch.Tensor]]:
    """Each storage's bytes in new memory. What is in RAM comes first and one by one, so that it is not held twice."""
    allocate = ledger.on_host if on_host else ledger.on_device
    direct = []
    for storage in sorted(storages, key=lambda storage: storage.host is None):
        nbytes = storage.held_bytes
        if storage.host is not None:
            yield storage, allocate(backend, nbytes, storage.misalignment).copy_(storage.host)
        elif stored := _direct_source(storage):
            direct.append((storage, stored, allocate(backend, nbytes, offset_in_page(stored, exact=True))))
        elif source := storage.held_source:
            ledger.bytes_read += source.read_into(data := allocate(backend, nbytes))
            yield storage, data
    if direct:
        read_into([(source, data) for _, source, data in direct])
    yield from ((storage, data) for storage, _, data in direct)


def _direct_source(storage: LazyStorage) -> Stored | None:
    source = storage.held_source
    return source if storage.host is None and isinstance(source, Stored) and source.is_direct else None
