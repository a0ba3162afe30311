"""The schemes: which tensors make up a weight in each, and the function that tells how their bytes lie."""

from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from headrace.quantization.fp8 import E4M3
from headrace.quantization.schemes import integers, layouts
from headrace.quantization.schemes.comfy import PLAIN_FP8
from headrace.quantization.schemes.found import Found

E8M0 = torch.float8_e8m0fnu
FP8 = (E4M3, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, E8M0)
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
"""The dtypes of weights that are not quantized."""
EXPONENTS = (E8M0, torch.uint8)
BYTES = (torch.uint8, torch.float4_e2m1fn_x2)
INT8, INT32 = (torch.int8,), (torch.int32,)


class Part(NamedTuple):
    """One of a weight's tensors."""

    names: str
    """What it may be called in its module. `{}` is the weight's own name; names without it need a `weight`."""
    dtypes: tuple[torch.dtype, ...]
    optional: bool = False

    def keys(self, weight: str) -> Iterator[str]:
        module, dot, own = weight.rpartition(".")
        return (module + dot + name.format(own) for name in self.names.split() if "{}" in name or own == "weight")


class Scheme:
    def __init__(
        self,
        name: str,
        layout: Callable[[Found], torch.Tensor],
        *,
        comfy: tuple[str | None, ...] = (None,),
        library_key: str | None = None,
        **parts: Part,
    ) -> None:
        """`parts` are by the role that `layout` knows them by, and one of them is "codes".

        `comfy` is what ComfyUI's marker may call the format, with None for no marker. A module that has `library_key`
        is the library's own, and loads the tensors itself.
        """
        self.name, self.layout, self.parts, self.comfy, self.library_key = name, layout, parts, comfy, library_key

    def weight_of(self, key: str) -> str | None:
        """The weight's key, if `key` has the name of this scheme's codes."""
        module, dot, own = key.rpartition(".")
        name = self.parts["codes"].names
        if "{}" not in name:
            return f"{module}{dot}weight" if own == name else None
        return key.removesuffix(name[2:]) if key.endswith(name[2:]) else None

    def keys_in(self, state: Mapping[str, Any], weight: str, passed_over: Container[str]) -> dict[str, str] | None:
        """The key of each part, if all that are needed are there with the right dtypes."""
        found = {}
        for role, part in self.parts.items():
            keys = [key for key in part.keys(weight) if key in state and key not in passed_over]
            if len(keys) > 1:
                raise ValueError(f"has two {role}, {keys[0]!r} and {keys[1]!r}")
            if keys and getattr(state[keys[0]], "dtype", None) in part.dtypes:
                found[role] = keys[0]
            elif keys or not part.optional:
                return None
        return found


_ANY_SCALE = "{}_scale {}_scale_inv scale_weight scale"
_NVFP4: dict[str, Any] = {
    "codes": Part("{}", BYTES),
    "scales": Part("{}_scale", (E4M3, torch.uint8)),
    "second_scale": Part("{}_scale_2", FLOATS),
    "input_scales": Part("pre_quant_scale", FLOATS, optional=True),
}

PLAIN = Scheme(
    "fp8",
    layouts.one_in_a_byte,
    comfy=(None, *PLAIN_FP8),
    codes=Part(
        "{}", FP8 + FLOATS
    ),  # Codes of 16 bits or more are fp8 that was cast, or a layer that its writer spared.
    scales=Part(_ANY_SCALE, FLOATS + FP8 + EXPONENTS, optional=True),  # With exponents, this is MXFP8.
)
SCHEMES = (
    PLAIN,
    Scheme(
        "ComfyUI's MXFP8",
        layouts.tiled_mxfp8,
        comfy=("mxfp8",),
        codes=Part("{}", FP8),
        scales=Part("{}_scale", EXPONENTS),
    ),
    Scheme(
        "int8",  # compressed-tensors, ModelOpt and ComfyUI.
        layouts.one_in_a_byte,
        comfy=(None, "int8_tensorwise"),
        codes=Part("{}", INT8),
        scales=Part("{}_scale", FLOATS),
        zeros=Part("{}_zero_point", INT8, optional=True),
    ),
    Scheme(
        "quanto",
        layouts.one_in_a_byte,
        library_key="output_scale",
        codes=Part("{}._data", INT8 + FP8),
        scales=Part("{}._scale", FLOATS),
    ),
    Scheme(
        "MXFP4",  # DeepSeek V4's experts, and ModelOpt.
        layouts.mxfp4,
        codes=Part("{}", INT8 + BYTES),
        scales=Part(_ANY_SCALE, EXPONENTS),
    ),
    Scheme(
        "gpt-oss's MXFP4",
        layouts.gpt_oss,
        codes=Part("{}_blocks", BYTES),
        scales=Part("{}_scales", EXPONENTS),
    ),
    Scheme(
        "compressed-tensors' MXFP4",
        layouts.mxfp4,
        codes=Part("{}_packed", BYTES),
        scales=Part("{}_scale", EXPONENTS),
    ),
    Scheme("ModelOpt's NVFP4", layouts.nvfp4, **_NVFP4),
    Scheme("ComfyUI's NVFP4", partial(layouts.nvfp4, comfy=True), comfy=("nvfp4",), **_NVFP4),
    Scheme(
        "compressed-tensors' NVFP4",
        partial(layouts.nvfp4, divide=True),
        codes=Part("{}_packed", BYTES),
        scales=Part("{}_scale", (E4M3,)),
        second_scale=Part("{}_global_scale", FLOATS),
    ),
    Scheme(
        "compressed-tensors' integers",
        integers.compressed,
        codes=Part("{}_packed", INT32),
        scales=Part("{}_scale", FLOATS),
        shape=Part("{}_shape", (torch.int64, torch.int32)),
        zeros=Part("{}_zero_point", INT32 + INT8, optional=True),
        groups=Part("{}_g_idx", INT32, optional=True),
    ),
    Scheme(
        "AWQ or GPTQ",
        integers.awq_or_gptq,
        codes=Part("qweight", INT32),
        scales=Part("scales", FLOATS),
        zeros=Part("qzeros", INT32),
        groups=Part("g_idx", INT32, optional=True),
    ),
)
"""Where several fit a weight, the one that explains the most tensors is taken."""

CODE_DTYPES = frozenset(dtype for scheme in SCHEMES for dtype in scheme.parts["codes"].dtypes).difference(FLOATS)

UNREAD = {
    "wscales": "SVDQuant (Nunchaku)",
    "W_q": "HQQ",
    "trellis": "EXL3",
    "q_weight": "EXL2",
    "codebooks": "AQLM",
    "biases": "MLX",
    "_weight_qdata": "torchao",
    "_shift": "quanto int4 or int2",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "qweight": "GPTQ or AWQ",
    "weight_packed": "compressed-tensors",
    "weight_scale_2": "NVFP4",
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scale_weight"), "scaled"),
}
"""Names that give away a quantization when no scheme has taken them, the most telling first."""
