"""Parts of a model that no checkpoint fills."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import nn

from headrace.errors import CheckpointError
from headrace.runtime.model.empty import empty_weights
from headrace.tensors.layout import CPU, Layout
from headrace.tensors.lazy import from_source
from headrace.tensors.source import Missing
from headrace.tensors.spill import Spill


def construct_buffers(model: Any, arguments: dict[str, Any]) -> None:
    """transformers builds on `meta`, and leaves the buffers that are not saved to `_init_weights`. Its own models
    fill them there, but a custom model's would be uninitialised memory. They are taken from a twin without weights."""
    if type(model).__module__.startswith("transformers."):
        return
    saved = model.state_dict().keys()
    names = [name for name, _ in model.named_buffers() if name not in saved]
    if not names:
        return
    with empty_weights(), torch.random.fork_rng(devices=[]), torch.no_grad():
        constructed = dict(type(model)._from_config(model.config, **arguments).named_buffers())
    for name in names:
        if name in constructed and not constructed[name].is_meta:
            path, _, own = name.rpartition(".")
            setattr(model.get_submodule(path), own, constructed[name])


class _Absent(nn.Module):
    """Takes the place of a part that the checkpoint does not have."""

    def __init__(self, message: str) -> None:
        super().__init__()
        self.message = message

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CheckpointError(self.message)

    @property
    def dtype(self) -> NoReturn:
        """Models ask for this before they call it."""
        self.forward()


def beside_the_text_model(model: Any) -> list[str]:
    """The names of a multimodal model's towers and projectors."""
    if model.config.get_text_config(decoder=True) is model.config or model.config.is_encoder_decoder:
        return []
    kept = (model.get_decoder(), model.get_output_embeddings())

    def search(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if not any(inner in kept for inner in child.modules()):
                yield prefix + name
            elif child not in kept:
                yield from search(child, f"{prefix}{name}.")

    return list(search(model, ""))


def stand_ins(model: nn.Module, parts: list[str]) -> dict[str, torch.Tensor]:
    """Tensors that take no memory, for the parts that `remove` will take out. The loader would make up real ones."""
    found: dict[str, torch.Tensor] = {}
    for part in parts:
        for name, value in model.get_submodule(part).state_dict(prefix=f"{part}.").items():
            layout = Layout.row_major(value.dtype, value.shape)
            is_small = value.dim() < 2
            found[name] = (
                torch.zeros_like(value, device=CPU)
                if is_small
                else from_source(Missing(name, layout.nbytes), layout, CPU, Spill())
            )
    return found


def remove(model: nn.Module, parts: list[str], where: str) -> None:
    for part in parts:
        message = f"{where} has only the text model, and not {part}. For images or sound, use the safetensors files."
        model.set_submodule(part, _Absent(message))
