"""`torch.sim`: the parts of `torch.cuda` and `torch.mps` that the engine and torch itself call."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from simgpu import gds, kernels, memory, pinned, streams
from simgpu.ledger import ledger

Event, Stream, gds = streams.Event, streams.Stream, gds


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def is_current_stream_capturing() -> bool:
    return ledger.capturing


def device_count() -> int:
    return 2 if ledger.second.capacity else 1


def current_device() -> int:
    return streams.local.index


def get_device_name(device: object = None) -> str:
    return "Simulated GPU"


@contextlib.contextmanager
def device(device: object) -> Iterator[None]:
    previous, streams.local.index = streams.local.index, streams.index_of(device)
    try:
        yield
    finally:
        streams.local.index = previous


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def current_stream(device: object = None) -> Stream:
    return streams.local.streams[streams.index_of(device)]


def default_stream(device: object = None) -> Stream:
    return streams.defaults[streams.index_of(device)]


def set_stream(stream: Stream) -> None:
    streams.local.streams[stream.index] = stream


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    stream, current = stream or streams.local.stream, streams.local.streams
    previous, current[stream.index] = current[stream.index], stream
    try:
        with device(stream.index):
            yield
    finally:
        current[stream.index] = previous


def synchronize(device: object = None) -> None:
    streams.host_wait(streams.issued)


def _pool(device: object) -> Any:
    return ledger.memory_of(streams.index_of(device))


def memory_allocated(device: object = None) -> int:
    with ledger.lock:
        memory.collect()
        return _pool(device).allocated


def memory_reserved(device: object = None) -> int:
    """Freed memory stays reserved until `empty_cache`."""
    return _pool(device).reserved


current_allocated_memory, driver_allocated_memory = memory_allocated, memory_reserved


def recommended_max_memory() -> int:
    return ledger.capacity


def max_memory_allocated(device: object = None) -> int:
    return _pool(device).peak


def reset_peak_memory_stats(device: object = None) -> None:
    _pool(device).peak = memory_allocated(device)


def mem_get_info(device: object = None) -> tuple[int, int]:
    pool = _pool(device)
    if ledger.intel:
        raise RuntimeError("The device doesn't support querying the available free memory.")
    others = 0 if ledger.wddm else pool.taken + ledger.page_cache
    return max(pool.capacity - others - pool.reserved, 0), pool.capacity


def device_memory_used(device: object = None) -> int:
    if not ledger.has_nvml:
        raise ModuleNotFoundError("nvidia-ml-py does not seem to be installed or it can't be imported.")
    pool = _pool(device)
    return min(pool.taken + pool.reserved, pool.capacity)


def get_device_properties(device: object = None) -> SimpleNamespace:
    name = "is_integrated_gpu" if ledger.intel else "is_integrated"
    return SimpleNamespace(total_memory=_pool(device).capacity, **{name: ledger.integrated})


def get_device_capability(device: object = None) -> tuple[int, int]:
    return ledger.capability


def empty_cache() -> None:
    with ledger.lock:
        ledger.empty_cache_calls += 1
        if memory_allocated() < ledger.reserved:
            synchronize()  # As `cudaFree` does.
        ledger.reserved, ledger.second.reserved = ledger.allocated, ledger.second.allocated


def get_per_process_memory_fraction(device: object = None) -> float:
    return _pool(device).fraction


def set_per_process_memory_fraction(fraction: float, device: object = None) -> None:
    _pool(device).fraction = fraction


def manual_seed_all(seed: int) -> None:
    kernels.generator.manual_seed(seed)


manual_seed = manual_seed_all


def get_rng_state(device: object = None) -> torch.Tensor:
    return kernels.generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: object = None) -> None:
    kernels.generator.set_state(new_state)


def cudart() -> SimpleNamespace:
    assert not (ledger.apple or ledger.intel), "only CUDA pins a range of memory"
    return SimpleNamespace(cudaHostRegister=_host_register, cudaHostUnregister=_host_unregister)


def _host_register(address: int, nbytes: int, flags: int) -> int:
    with ledger.lock:
        return _remember(pinned.register(address, nbytes))


def _host_unregister(address: int) -> int:
    with ledger.lock:
        return _remember(pinned.unregister(address))


def _remember(code: int) -> int:
    if code != pinned.SUCCESS:
        streams.local.error = f"sim error {code}, left by an earlier call to pin or unpin memory"
    return code
