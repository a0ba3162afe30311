"""Beside a GPU, an expert that is in RAM can be computed there, or be uploaded. Both happen at once.

The share of each follows from speeds that are measured once in a process, and not from the clock. So the same calls
give the same results for as long as the process lives.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from headrace.backends import Backend
from headrace.quantization.matrix import Matrix
from headrace.runtime.experts.tables import multiply_packed
from headrace.tensors.layout import CPU, Layout, empty_bytes
from headrace.tensors.storage import LazyStorage

MANY_TOKENS = 16


class Speeds(NamedTuple):
    """In seconds, for one expert's matrix."""

    upload: float
    first_token: float
    further_token: float
    round_trip: float
    """For the tokens to reach the CPU, and the results the device."""


_measured: dict[tuple[Any, ...], Speeds] = {}


def has(storage: LazyStorage) -> bool:
    return storage.host is not None and storage.host.is_cpu


def choose(counts: Mapping[int, int], absent: int, speeds: Speeds) -> frozenset[int]:
    """Of experts with these numbers of tokens, those for the CPU, so that it and the bus end soonest."""
    rows = sorted(counts, key=counts.__getitem__)
    ends, busy = [absent * speeds.upload], speeds.round_trip
    for taken, row in enumerate(rows, 1):
        busy += speeds.first_token + (counts[row] - 1) * speeds.further_token
        ends.append(max(busy, (absent - taken) * speeds.upload))
    return frozenset(rows[: ends.index(min(ends))])


def multiply(
    tokens: torch.Tensor, layout: Layout, experts: Sequence[tuple[LazyStorage, Matrix | None, int, int]]
) -> torch.Tensor:
    """Each expert, from its copy in RAM, on its range of the tokens. Other rows of the result are not written."""
    out = tokens.new_empty(len(tokens), layout.shape[1])
    fused: list[Any] = []
    for storage, matrix, start, end in experts:
        data = storage.host
        assert data is not None
        if matrix:
            fused.append((matrix, data, start, end))
            continue
        if storage.packed:
            storage.packed.packing.dequantize(data, data := empty_bytes(storage.nbytes, CPU))
        torch.mm(tokens[start:end], layout.view(data), out=out[start:end])
    multiply_packed(tokens, fused, out)
    return out


def speeds(backend: Backend, expert: LazyStorage, matrix: Matrix | None, layout: Layout) -> Speeds:
    key = backend.device, matrix, layout, torch.get_num_threads()
    if key not in _measured:
        _measured[key] = _measure(backend, expert, matrix, layout)
    return _measured[key]


def _measure(backend: Backend, expert: LazyStorage, matrix: Matrix | None, layout: Layout) -> Speeds:
    host = expert.host
    assert host is not None
    target, tokens = (
        backend.allocate(len(host)),
        torch.ones(MANY_TOKENS, layout.shape[0], dtype=layout.dtype, device=CPU),
    )
    on_device = tokens[:1].to(backend.device)

    def upload() -> None:
        backend.wait_for(done := backend.copy([(target, host)] * 4, [mark] if (mark := backend.mark()) else []))
        if done:
            done.synchronize()

    one, many = (
        _best_time(lambda count=count: multiply(tokens, layout, [(expert, matrix, 0, count)] * 4)) / 4  # type: ignore[misc]
        for count in (1, MANY_TOKENS)
    )
    round_trip = _best_time(lambda: on_device.cpu().to(backend.device))
    return Speeds(_best_time(upload) / 4, one, max(many - one, 0) / (MANY_TOKENS - 1), round_trip)


def _best_time(work: Callable[[], object]) -> float:
    best = math.inf
    for _ in range(4):
        began = time.perf_counter()
        work()
        best = min(best, time.perf_counter() - began)
    return best
