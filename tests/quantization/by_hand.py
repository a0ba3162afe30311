"""Random weights in each scheme, packed in the plainest way, for tests that run without the schemes' libraries.

Each function gives a layer's tensors by their names in the module, and the values that they stand for.
"""

import json
from functools import partial

import torch

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
GROUP = 64


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def words(fields, bits, order=None):
    """Packs the last dimension into int32, lowest field first."""
    fields = fields.unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def pairs(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def tiled(scales):
    rows, count = scales.shape
    out = torch.zeros(-(-rows // 128) * 128, -(-count // 4) * 4, dtype=torch.uint8)
    row, group = torch.arange(rows)[:, None], torch.arange(count)
    tile = row // 128 * (out.shape[1] // 4) + group // 4
    out.view(-1)[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4] = scales.view(torch.uint8)
    return out.view(scales.dtype)


def exponents(rows, columns):
    scales = torch.randint(118, 123, (rows, columns // 32), dtype=torch.uint8)
    return scales, (2.0 ** (scales - 127.0)).repeat_interleave(32, 1)


def mxfp4(rows, columns, names=("weight_packed", "weight_scale"), dtypes=(torch.uint8, torch.uint8)):
    codes, (scales, spread) = torch.randint(16, (rows, columns)), exponents(rows, columns)
    return {names[0]: pairs(codes).view(dtypes[0]), names[1]: scales.view(dtypes[1])}, FP4[codes] * spread


def mxfp8(rows, columns, comfy=False):
    codes, (scales, spread) = torch.randn(rows, columns).to(E4M3), exponents(rows, columns)
    more = {"weight_scale": tiled(scales), "comfy_quant": marker(format="mxfp8")} if comfy else {}
    return {"weight": codes, "weight_scale": scales} | more, codes.float() * spread


def nvfp4(rows, columns, writer):
    codes, scales = torch.randint(16, (rows, columns)), (torch.rand(rows, columns // 16) * 400).to(E4M3)
    second, spread = (torch.rand(()) + 1) / 3e4, scales.float().repeat_interleave(16, 1)
    if writer == "compressed":
        stored = {"weight_packed": pairs(codes), "weight_scale": scales, "weight_global_scale": 1 / second[None]}
        return stored | {"input_global_scale": torch.ones(1)}, FP4[codes] * (spread / (1 / second))
    stored = {"weight": pairs(codes), "weight_scale": scales, "weight_scale_2": second, "input_scale": torch.ones(())}
    values = FP4[codes] * (spread * second)
    if writer == "comfy":
        swapped = stored["weight"] >> 4 | stored["weight"] << 4
        stored |= {"weight": swapped, "weight_scale": tiled(scales), "comfy_quant": marker(format="nvfp4")}
    if writer == "smoothed":
        stored["pre_quant_scale"] = (torch.rand(columns) + 0.5).bfloat16()
        values *= stored["pre_quant_scale"]
    return stored, values


def int8(rows, columns, names=("weight", "weight_scale"), rotation=0):
    codes, scales = torch.randint(-128, 128, (rows, columns), dtype=torch.int8), torch.rand(rows, 1) / 1e3
    stored, values = {names[0]: codes, names[1]: scales}, codes.float()
    if rotation:
        stored["comfy_quant"] = marker(format="int8_tensorwise", convrot=True, convrot_groupsize=rotation)
        matrix = four = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2
        while len(matrix) < rotation:
            matrix = torch.kron(matrix, four)
        stored["weight_scale"] = scales = 2.0 ** scales.log2().round()  # So that no sum rounds, in any order.
        values = (values.view(-1, rotation) @ matrix).view(rows, columns)
    return stored, values * scales


def integers(rows, columns, writer, bits=4, symmetric=False, act_order=False):
    count = -(-columns // GROUP)
    codes, zeros = torch.randint(1 << bits, (rows, columns)), torch.randint(1 << bits, (rows, count))
    zeros = torch.full_like(zeros, 1 << bits - 1) if symmetric else zeros
    scales = ((torch.rand(rows, count) + 1) / 20 / 2**bits).half()
    groups = (torch.randperm(columns) if act_order else torch.arange(columns)).int() // GROUP
    if writer == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        stored = {"qweight": words(codes.T, bits, order), "qzeros": words(zeros.T, bits, order), "scales": scales.T}
    elif writer == "compressed":
        stored = {"weight_packed": words(codes, bits), "weight_scale": scales}
        stored["weight_shape"] = torch.tensor([rows, columns])
        stored |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
        stored |= {"weight_g_idx": groups} if act_order else {}
    else:
        less = words(torch.ones(32 // bits, dtype=torch.int64), bits) * (writer == "gptq")
        stored = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - less}
        stored |= {"scales": scales.T, "g_idx": groups}
    return stored, (codes - zeros[:, groups]) * scales.float()[:, groups]


def _compressed(kind):
    weights = {"num_bits": 4, "group_size": GROUP}
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": {"all": {"weights": weights}}}


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP}
_MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}

SCHEMES = {
    "mxfp4": (mxfp4, _compressed("mxfp4-pack-quantized")),
    "deepseek": (partial(mxfp4, names=("weight", "scale"), dtypes=(torch.int8, E8M0)), {"quant_method": "fp8"}),
    "mxfp8": (mxfp8, {"quant_method": "mxfp8"}),
    "comfy-mxfp8": (partial(mxfp8, comfy=True), None),
    "modelopt-nvfp4": (partial(nvfp4, writer="modelopt"), _MODELOPT),
    "smoothed-nvfp4": (partial(nvfp4, writer="smoothed"), _MODELOPT | {"quant_algo": "NVFP4_AWQ"}),
    "compressed-nvfp4": (partial(nvfp4, writer="compressed"), _compressed("nvfp4-pack-quantized")),
    "comfy-nvfp4": (partial(nvfp4, writer="comfy"), None),
    "int8": (int8, _compressed("int-quantized")),
    "rotated": (partial(int8, rotation=64), None),
    "quanto": (partial(int8, names=("weight._data", "weight._scale")), None),
    "compressed-int4": (partial(integers, writer="compressed", symmetric=True), _compressed("pack-quantized")),
    "compressed-zeros": (partial(integers, writer="compressed"), _compressed("pack-quantized")),
    "compressed-act-order": (partial(integers, writer="compressed", act_order=True), _compressed("pack-quantized")),
    "awq": (partial(integers, writer="awq"), {"quant_method": "awq", "version": "GEMM", "group_size": GROUP}),
    "gptq": (partial(integers, writer="gptq"), _GPTQ),
    "gptq-act-order": (partial(integers, writer="gptq", act_order=True), _GPTQ),
    "gptq-v2-int8": (partial(integers, writer="v2", bits=8), _GPTQ | {"bits": 8, "checkpoint_format": "gptq_v2"}),
    "gptq-int2": (partial(integers, writer="gptq", bits=2), _GPTQ | {"bits": 2}),
}
"""Each one's writer, and the `quantization_config` that goes with it."""


def quantized(state, scheme, wanted=lambda key: True):
    """A state dict with random matrices in a scheme, and one with their values."""
    stored, values = dict(state), dict(state)
    for key in [key for key, value in state.items() if value.dim() == 2 and key.endswith("weight") and wanted(key)]:
        tensors, values[key] = SCHEMES[scheme][0](*stored.pop(key).shape)
        stored |= {key.removesuffix("weight") + name: tensor for name, tensor in tensors.items()}
    return stored, values
