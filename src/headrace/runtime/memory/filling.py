"""Reads weights into memory of their own, all at once: at loading, and when a budget grows."""

from collections.abc import Callable, Iterator, Sequence

import torch

from headrace.backends import Backend
from headrace.tensors.source import Stored
from headrace.tensors.storage import LazyStorage
from headrace.transfer.batch import offset_in_page
from headrace.transfer.ledger import Ledger

ReadInto = Callable[[Sequence[tuple[Stored, torch.Tensor]]], None]


def fetch(
    storages: Sequence[LazyStorage], backend: Backend, ledger: Ledger, read_into: ReadInto, on_host: bool
) -> Iterator[tuple[LazyStorage, torch.Tensor]]:
    """Each storage's bytes in new memory. What is in RAM comes first and one by one, so that it is not held twice."""
    allocate = ledger.on_host if on_host else ledger.on_device
    direct = []
    for storage in sorted(storages, key=lambda storage: storage.host is None):
        source, nbytes = storage.held_source, storage.held_bytes
        if storage.host is not None:
            yield storage, allocate(backend, nbytes, storage.misalignment).copy_(storage.host)
        elif isinstance(source, Stored) and source.is_direct:
            direct.append((storage, source, allocate(backend, nbytes, offset_in_page(source, exact=True))))
        elif source is not None:
            ledger.bytes_read += source.read_into(data := allocate(backend, nbytes))
            yield storage, data
    if direct:
        read_into([(source, data) for _, source, data in direct])
    yield from ((storage, data) for storage, _, data in direct)
