"""Runs code that was written for CUDA on MPS or on the CPU.

A torch function mode rewrites the arguments of tensor operations. What such a mode never sees is patched.

Wrapping only the functions that take a device would spare the other operators a call in Python. But torch knows its
functions by identity: TorchScript cannot compile a wrapped factory, `with torch.device(...)` would pass it over, and a
tensor subclass would no longer be given the `Tensor.to` that it looks for.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch

from headrace.backends import redirects, resolve_device
from headrace.errors import OptionError
from headrace.redirect import aliases, amp, bus, graphs, legacy, mode, precision, private, processes, runtime, streams
from headrace.redirect.patches import Patches

__all__ = ["redirect_cuda"]

_lock = threading.Lock()
_patches = Patches()


@contextlib.contextmanager
def redirect_cuda(to: str | torch.device = "auto") -> Iterator[torch.device]:
    """Inside, and in threads started inside, whatever asks for CUDA gets `to`: "mps" or "cpu". Yields that device.

    "auto" is MPS if there is one, else the CPU. Where CUDA is real, "auto" changes nothing.
    """
    device = resolve_device(to)
    if device.type == "xpu":
        if to != "auto":
            raise OptionError(f"to={to!r} cannot stand in for CUDA. Use 'auto', 'mps' or 'cpu'.")
        device = torch.device("cpu")
    if device.type == "cuda":
        if to != "auto":
            raise OptionError(f"to={to!r} is CUDA itself. Use 'auto', 'mps' or 'cpu'.")
        yield device
        return
    with _patched(device), private.keeping_default_device(), mode.Redirect():
        yield bus.device_for("cuda") if device.type == "cpu" else device


@contextlib.contextmanager
def _patched(device: torch.device) -> Iterator[None]:
    """The first to enter puts the patches on and the last to leave takes them off, since threads may overlap."""
    try:
        with _lock:
            redirects.append(device)
            if len(redirects) == 1:
                for part in (mode, runtime, streams, graphs, amp, precision, legacy, private, aliases):
                    part.install(_patches)
                processes.install(_patches, redirect_cuda)
        yield
    finally:
        with _lock:
            del redirects[len(redirects) - 1 - redirects[::-1].index(device)]
            if not redirects:
                _patches.close()
