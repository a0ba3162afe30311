"""The ways to run a model that workloads share."""

from itertools import chain
from pathlib import Path

import psutil
import torch

from benchmarks import machine
from benchmarks.spec import Contender, Workload


def load_mapped(workload: Workload, scratch: Path, **options: object) -> torch.nn.Module:
    """The library's own loader, which maps the files."""
    model = workload.model
    return model.import_class().from_pretrained(model.folder, dtype=torch.bfloat16, **options)


def _load_plain(workload: Workload, scratch: Path) -> torch.nn.Module:
    # Mapped pages cannot be dropped from the cache, so a model left mapped would keep the file warm for the peers.
    model = load_mapped(workload, scratch)
    for tensor in chain(model.parameters(), model.buffers()):
        tensor.data = machine.copy_to(workload.device, tensor.data)
    return model


def _load_accelerate(workload: Workload, scratch: Path) -> torch.nn.Module:
    budgets = {} if workload.vram is None else {0: workload.vram}
    budgets["cpu"] = psutil.virtual_memory().available if workload.ram is None else workload.ram
    return load_mapped(workload, scratch, device_map="sequential", max_memory=budgets, offload_folder=str(scratch))


def _load_group_offload(workload: Workload, scratch: Path) -> torch.nn.Module:
    model = load_mapped(workload, scratch)
    streamed = workload.device != "cpu"
    model.enable_group_offload(
        onload_device=torch.device(workload.device),
        offload_type="block_level",
        num_blocks_per_group=1,
        use_stream=streamed,
        record_stream=streamed,
        offload_to_disk_path=None if workload.ram is None else str(scratch),
    )
    return model


def _load_headrace(workload: Workload, scratch: Path, **options: object) -> torch.nn.Module:
    import headrace

    budgets = {tier: nbytes for tier, nbytes in [("ram", workload.ram), ("vram", workload.vram)] if nbytes is not None}
    model = workload.model
    return headrace.from_pretrained(model.source, device=workload.device, dtype=model.dtype, **budgets, **options)


PLAIN = Contender(
    "plain",
    _load_plain,
    note="all in memory, with no budget. Its peak RAM includes the mapped file that it is copied from.",
)
ACCELERATE = Contender("accelerate", _load_accelerate, imports=["accelerate"], peer=True)
MMAP = Contender(
    "mmap",
    load_mapped,
    peer=True,
    note="transformers' own loading, and the reference for output. It takes no budget, so it has all the free RAM.",
)
GROUP_OFFLOAD = Contender(
    "group-offload",
    _load_group_offload,
    imports=["diffusers.hooks"],
    peer=True,
    note="diffusers' own, a block at a time. It has no setting that keeps blocks resident, so it moves them all.",
)
HEADRACE = Contender("headrace", _load_headrace, imports=["headrace.from_pretrained"], reads_ahead=True)
