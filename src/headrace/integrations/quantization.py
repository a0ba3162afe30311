"""What a config's `quantization_config` means for loading."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from headrace.errors import CheckpointError
from headrace.formats.checkpoint import Checkpoint
from headrace.quantization.schemes.config import READ, stated_beside, stated_in
from headrace.quantization.schemes.folding import fold_scales, refuse_leftover_codes
from headrace.tensors.lazy import is_packed


def method_of(quantization: Any) -> str | None:
    return stated_in(quantization).method


def take_from(config: Any) -> Any:
    """Takes the `quantization_config` out of a transformers config, so that plain modules are built for the weights.

    That of bitsandbytes stays, as its own modules compute.
    """
    holders = [
        holder for holder in (config, config.get_text_config(decoder=True)) if "quantization_config" in vars(holder)
    ]
    found = next((holder.quantization_config for holder in holders if holder.quantization_config), None)
    for holder in holders if method_of(found) != "bitsandbytes" else ():
        vars(holder).pop("quantization_config", None)
    return found


def refuse_unread(quantization: Any, name: str) -> None:
    """Needs only the config, so ask before the download."""
    if unread := stated_in(quantization).unread:
        raise CheckpointError(
            f"{name} is quantized with {unread}, which from_pretrained does not read. Use a {READ} checkpoint, "
            "or load it with its own library and call headrace.offload(model)."
        )


def packed_state(checkpoint: Checkpoint, quantization: Any) -> dict[str, Any]:
    """The checkpoint's tensors, with codes and their scales as packed weights."""
    refuse_unread(quantization, checkpoint.path)
    stated = stated_in(quantization) if quantization else stated_beside(checkpoint.path)
    state = fold_scales(dict(checkpoint), dict, checkpoint.path, stated)
    refuse_leftover_codes(state, checkpoint.path)
    return state


def main_dtype(state: Mapping[str, torch.Tensor]) -> torch.dtype:
    """The commonest one. Beside packed weights only a 16-bit one counts, since fp32 is what their norms are kept in."""
    packed = any(map(is_packed, state.values()))
    elements: Counter[torch.dtype] = Counter()
    for value in state.values():
        if value.is_floating_point() and (value.dtype.itemsize == 2 if packed else value.dtype.itemsize > 1):
            elements[value.dtype] += value.numel()
    return max(+elements, key=elements.__getitem__, default=torch.bfloat16 if packed else torch.float32)


def _holds_codes(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 1 and tensor.dtype in (torch.uint8, torch.int8) and tensor.numel() > 0


def stand_in_for_codes(state: dict[str, Any]) -> dict[int, tuple[torch.Tensor, torch.Tensor]]:
    """bitsandbytes cannot wrap a lazy tensor, so it gets memory that is never touched, and so takes no RAM.

    Changes `state`. Returns each stand-in and what it stands for, by address.
    """
    found = {}
    for name, value in state.items():
        if _holds_codes(value):
            state[name] = torch.empty(value.shape, dtype=value.dtype, device="cpu")
            found[state[name].data_ptr()] = state[name], value
    return found


def codes_for(
    model: torch.nn.Module, stand_ins: Mapping[int, tuple[torch.Tensor, torch.Tensor]], where: str
) -> dict[int, torch.Tensor]:
    """The real values, by the identity of the parameter that has their stand-in."""
    values = {}
    for name, parameter in model.named_parameters() if stand_ins else ():
        if _holds_codes(parameter):
            _, codes = stand_ins.get(parameter.data_ptr(), (None, None))
            if codes is None or codes.shape != parameter.shape or not parameter.is_contiguous():
                raise CheckpointError(
                    f"{where}: transformers rearranges {name!r}, so it cannot be read lazily. "
                    "Load the model with transformers, and call headrace.offload(model)."
                )
            values[id(parameter)] = codes
    return values
