"""Reads weights into memory of their own, all at once: at loading, and when a budget grows."""

from collections.abc import Callable, Iterator, Sequence

import torch

from headrace.backends import Backend
from headrace.tensors.cell import Cell
from headrace.tensors.gathered import Gathered
from headrace.tensors.source import Source, Stored
from headrace.transfer.cargo import page_skew
from headrace.transfer.ledger import Ledger

ReadInto = Callable[[Sequence[tuple[Stored, torch.Tensor]]], None]


def fetch(
    cells: Sequence[Cell], backend: Backend, ledger: Ledger, read_into: ReadInto, on_host: bool
) -> Iterator[tuple[Cell, torch.Tensor]]:
    """Each cell's bytes in new memory. What is in RAM comes first and one by one, so that it is not held twice."""
    allocate = ledger.on_host if on_host else ledger.on_device
    direct = []
    for cell in sorted(cells, key=lambda cell: cell.host is None):
        source = cell.source
        if cell.host is not None:
            yield cell, allocate(backend, cell.nbytes, cell.skew).copy_(cell.host)
        elif isinstance(source, Gathered) and not source.is_written:  # What stays in memory needs no copy on disk.
            yield cell, source.gather(allocate(backend, cell.nbytes))
            ledger.bytes_read += sum(leaf.nbytes for leaf in source.scattered.leaves())
        elif isinstance(source, Stored):
            direct.append((cell, source, allocate(backend, cell.nbytes, page_skew(source, exact=True))))
        elif source is not None:
            yield cell, _evaluate(source, allocate(backend, cell.nbytes))
            ledger.bytes_read += sum(leaf.nbytes for leaf in source.leaves())
    if direct:
        read_into([(source, data) for _, source, data in direct])
    yield from ((cell, data) for cell, _, data in direct)


def _evaluate(source: Source, out: torch.Tensor) -> torch.Tensor:
    would_be_written = any(isinstance(leaf, Gathered) and not leaf.is_written for leaf in source.leaves())
    for start, part in [(0, source)] if would_be_written else source.parts():
        part.evaluate(out.device, lambda leaf: leaf.from_files().to(out.device), out[start : start + part.nbytes])
    return out
