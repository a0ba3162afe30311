"""Tells the parts of a model that torch.distributed has a hand in."""

import sys
from collections.abc import Iterable

from torch import nn

from headrace.runtime.model.selection import within


def left_to_fsdp(roots: Iterable[nn.Module]) -> set[nn.Module]:
    """The modules whose weights FSDP gathers and frees by itself."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = tuple(getattr(fsdp, name, ()) for name in ("FSDPModule", "FullyShardedDataParallel"))
    return within([module for root in roots for module in root.modules() if isinstance(module, kinds)] if fsdp else [])
