"""Run PyTorch models that are bigger than the memory at hand."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from headrace.errors import BudgetError, CheckpointError, HeadraceError, OptionError

if TYPE_CHECKING:
    from headrace.api import from_pretrained, handle, offload, open_checkpoint, plan
    from headrace.integrations.transformers.tokenizer import load_tokenizer
    from headrace.planning.plan import Plan
    from headrace.redirect import redirect_cuda
    from headrace.runtime.handle import Handle
    from headrace.runtime.model.empty import empty_weights
    from headrace.runtime.stats import Stats

__all__ = [
    "BudgetError",
    "CheckpointError",
    "Handle",
    "HeadraceError",
    "OptionError",
    "Plan",
    "Stats",
    "empty_weights",
    "from_pretrained",
    "handle",
    "load_tokenizer",
    "offload",
    "open_checkpoint",
    "plan",
    "redirect_cuda",
]
_OUTSIDE_THE_API = {
    "Handle": "runtime.handle",
    "Plan": "planning.plan",
    "Stats": "runtime.stats",
    "empty_weights": "runtime.model.empty",
    "load_tokenizer": "integrations.transformers.tokenizer",
    "redirect_cuda": "redirect",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that `headrace --help` does not import torch.
    if name in __all__:
        return getattr(import_module(f"headrace.{_OUTSIDE_THE_API.get(name, 'api')}"), name)
    raise AttributeError(f"module 'headrace' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
