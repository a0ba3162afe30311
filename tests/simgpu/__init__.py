"""A simulated GPU, `sim:0`, on which the real CUDA backend runs unchanged.

Its tensors are plain tensors whose bytes lie in RAM. All work is done at once by CPU kernels, while clocks record
what a real GPU would have been free to reorder. A missing wait therefore shows in `races()`, not in the numbers.

Registration is process-wide and cannot be undone, so tests that call `install()` need a process of their own.
"""

import atexit
import functools
import gc
import time

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from headrace.backends import BACKENDS, CudaBackend, MpsBackend
from simgpu import api, autocast, kernels, memory, pinned, streams
from simgpu.generator import Generator
from simgpu.ledger import ledger

__all__ = ["Generator", "install", "ledger", "races", "reset", "take_memory"]


@functools.cache
def install() -> torch.device:
    _setup_privateuseone_for_python_backend(rename="sim", backend_module=api)
    # Autograd's device thread drops its last tensors just after `backward` returns, and aborts if Python has ended.
    atexit.register(time.sleep, 0.3)
    kernels.register()
    autocast.register()
    torch.UntypedStorage.__new__ = staticmethod(memory.new_storage)
    BACKENDS["sim"] = CudaBackend
    return torch.device("sim", 0)


def reset(capacity: int = 1 << 30, pin_limit: int | None = None, apple: bool = False, second: int = 0) -> None:
    """Start again with an idle, empty device. Memory that is still alive stays usable, but no longer counts.

    With `apple`, the device has the limits of MPS, and the MPS backend drives it. `second` is the size of `sim:1`.
    """
    gc.collect()
    with ledger.lock:
        api.synchronize()
        memory.forget()
        pinned.forget()
        streams.local.error = None
        ledger.reset(capacity, pin_limit)
        ledger.second.capacity = second
        ledger.apple = ledger.opaque_addresses = apple
    BACKENDS["sim"] = MpsBackend if apple else CudaBackend


def take_memory(nbytes: int) -> None:
    """Have another program hold `nbytes` of the device from now on. Zero gives them back."""
    with ledger.lock:
        memory.collect()
        ledger.taken = nbytes
        ledger.reserved = max(min(ledger.reserved, ledger.capacity - nbytes), ledger.allocated)


def races() -> list[str]:
    """The races since `reset`, including changes to the sources of copies that are still in flight."""
    with ledger.lock:
        pinned.check_sources()
        return list(ledger.races)
