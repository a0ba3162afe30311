"""`torch.sim`: the parts of `torch.cuda` and `torch.mps` that the engine and torch itself call."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

import torch

from simgpu import kernels, memory, pinned, streams
from simgpu.ledger import ledger

Event, Stream = streams.Event, streams.Stream


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def is_current_stream_capturing() -> bool:
    return ledger.capturing


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def get_device_name(device: object = None) -> str:
    return "Simulated GPU"


def device(device: object) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def current_stream(device: object = None) -> Stream:
    return streams.local.stream


def default_stream(device: object = None) -> Stream:
    return streams.default


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    previous = streams.local.stream
    streams.local.stream = stream or previous
    try:
        yield
    finally:
        streams.local.stream = previous


def synchronize(device: object = None) -> None:
    streams.host_wait(streams.issued)


def memory_allocated(device: object = None) -> int:
    with ledger.lock:
        memory.collect()
        return ledger.allocated


def memory_reserved(device: object = None) -> int:
    """Freed memory stays reserved until `empty_cache`."""
    return ledger.reserved


current_allocated_memory, driver_allocated_memory = memory_allocated, memory_reserved


def recommended_max_memory() -> int:
    return ledger.capacity


def max_memory_allocated(device: object = None) -> int:
    return ledger.peak


def reset_peak_memory_stats(device: object = None) -> None:
    ledger.peak = memory_allocated()


def mem_get_info(device: object = None) -> tuple[int, int]:
    return max(ledger.capacity - ledger.taken - ledger.reserved, 0), ledger.capacity


def empty_cache() -> None:
    with ledger.lock:
        ledger.empty_cache_calls += 1
        if memory_allocated() < ledger.reserved:
            synchronize()  # As `cudaFree` does.
        ledger.reserved = ledger.allocated


def get_per_process_memory_fraction(device: object = None) -> float:
    return ledger.fraction


def set_per_process_memory_fraction(fraction: float, device: object = None) -> None:
    ledger.fraction = fraction


def manual_seed_all(seed: int) -> None:
    kernels.generator.manual_seed(seed)


manual_seed = manual_seed_all


def get_rng_state(device: object = None) -> torch.Tensor:
    return kernels.generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: object = None) -> None:
    kernels.generator.set_state(new_state)


def cudart() -> SimpleNamespace:
    assert not ledger.apple, "MPS pins no memory"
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
