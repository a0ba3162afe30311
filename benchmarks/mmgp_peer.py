"""mmgp, the offloader of Wan2GP, as a peer. It needs CUDA, and has no tier on the disk."""

from pathlib import Path

import torch

from benchmarks.contenders import load_mapped
from benchmarks.spec import Contender, Workload


def _load(workload: Workload, scratch: Path) -> torch.nn.Module:
    model = load_mapped(workload, scratch)
    from mmgp import offload  # Only now, since it replaces safetensors' reader with one that diffusers cannot call.

    for module in model.modules():
        module._lock_dtype = None  # Or it would refuse Wan, parts of which are in fp32, and narrow fp32 activations.
    # Its fastest way to stream, with its quantizing and its casts off, so that it computes what the others do.
    offload.all(
        {"transformer": model},
        pinnedMemory=True,
        perc_reserved_mem_max=0.8,
        quantizeTransformer=False,
        convertWeightsFloatTo=None,
        budgets={"transformer": workload.vram >> 20},
        verboseLevel=0,
    )
    torch.set_default_device(None)  # It leaves CUDA as the default, where the steps' seeded inputs would differ.
    return model


MMGP = Contender(
    "mmgp", _load, imports=["mmgp"], peer=True, note="with pinned RAM and the same VRAM, and no quantizing."
)
