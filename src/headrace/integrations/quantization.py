"""What a config's `quantization_config` means for loading."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from headrace.errors import CheckpointError
from headrace.formats.opened import Checkpoint
from headrace.quantization.fp8 import is_fp8
from headrace.quantization.scales import fold_scales, stated_blocks
from headrace.tensors.lazy import is_packed

_MAY_BE_FP8 = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")


def method_of(quantization: Mapping[str, Any] | None) -> str | None:
    return str(quantization.get("quant_method") or quantization.get("quant_algo")) if quantization else None


def refuse_unless_fp8(
    quantization: Mapping[str, Any] | None, name: str, state: Mapping[str, Any] | None = None
) -> None:
    """Ask before the download, and again with the tensors."""
    if not quantization:
        return
    dtypes = {value.dtype for value in (state or {}).values()}
    only_fp8 = any(map(is_fp8, dtypes)) and not dtypes & {torch.int8, torch.uint8, torch.int32}
    if method_of(quantization) not in _MAY_BE_FP8 or quantization.get("transform_config") or (state and not only_fp8):
        raise CheckpointError(
            f"{name} is quantized with {method_of(quantization)!r}, which from_pretrained does not read. Use a 16-bit, "
            "fp8 or GGUF checkpoint, or load it with its own library and call headrace.offload(model)."
        )


def widened_state(checkpoint: Checkpoint, quantization: Mapping[str, Any] | None) -> dict[str, Any]:
    """The checkpoint's tensors, with fp8 as packed weights."""
    state = dict(checkpoint)
    refuse_unless_fp8(quantization, checkpoint.path, state)
    return fold_scales(state, dict, checkpoint.path, stated_blocks(quantization))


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
    for name, each in model.named_parameters() if stand_ins else ():
        if _holds_codes(each):
            _, codes = stand_ins.get(each.data_ptr(), (None, None))
            if codes is None or codes.shape != each.shape or not each.is_contiguous():
                raise CheckpointError(
                    f"{where}: transformers rearranges {name!r}, so it cannot be read lazily. "
                    "Load the model with transformers, and call headrace.offload(model)."
                )
            values[id(each)] = codes
    return values
