"""What other libraries and the benchmarks call on a GPU, and the simulator lacks. These let such calls pass.

They model nothing: no memory is pinned and no graph is replayed, so `races()` means nothing once they are installed.
"""

import contextlib
from types import SimpleNamespace

import safetensors.torch
import torch

from simgpu import api


def install() -> None:
    load_file = safetensors.torch.load_file  # It knows the names of real devices only.
    safetensors.torch.load_file = lambda path, device="cpu", **options: {
        name: tensor.to(device) for name, tensor in load_file(path, **options).items()
    }
    torch.Tensor.pin_memory = lambda tensor: tensor.clone()
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.accelerator.empty_cache = api.empty_cache
    api.CUDAGraph = lambda: SimpleNamespace(replay=lambda: None)
    api.graph = contextlib.nullcontext
