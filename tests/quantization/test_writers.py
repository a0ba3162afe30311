"""Each scheme as its own program writes it, against that program's decoder. Skipped where that is not installed."""

import copy
import importlib
import importlib.util
import json
import sys
from functools import partial

import pytest
import torch
import transformers
from helpers import same, save
from quantization.by_hand import marker
from torch import nn

import headrace
from headrace.tensors.lazy import is_packed

pytestmark = pytest.mark.filterwarnings("ignore")

ROWS, COLUMNS = 160, 512


def read(folder, stored, config=None, dtype=torch.float32):
    """The weight that headrace finds in a layer's tensors."""
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    layer = nn.Linear(COLUMNS, ROWS, bias=False, dtype=dtype)
    headrace.offload(layer, checkpoint=save(stored, folder / "layer.safetensors"), device="cpu")
    assert is_packed(layer.weight)
    return layer.weight.detach().clone()


def uneven(*shape):
    """Rows and columns of different sizes, so that a scale that is taken from the wrong place shows."""
    return torch.randn(shape) * (torch.rand(shape[0], 1) + 0.1) * (torch.rand(shape[1]) + 0.1) + 0.1


def llama(dtype):
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(vocab_size=64, **sizes), dtype=dtype)


def agree(folder, values):
    model = headrace.from_pretrained(folder, device="cpu", ram="min")
    assert is_packed(model.model.layers[0].mlp.down_proj.weight)
    state = model.state_dict()
    same(dict(state), {key: values[key] for key in state})


@pytest.fixture
def submodule(monkeypatch):
    """Imports a module without the `__init__` files above it, which need much more, or an older transformers."""

    def load(name):
        if not importlib.util.find_spec(name.partition(".")[0]):
            pytest.skip(f"{name} is not installed")
        parts = name.split(".")
        for package in (".".join(parts[:depth]) for depth in range(1, len(parts))):
            if package not in sys.modules:
                spec = importlib.util.find_spec(package)
                monkeypatch.setitem(sys.modules, package, importlib.util.module_from_spec(spec))
        return importlib.import_module(name)

    return load


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        *((name, {}) for name in ("W4A16", "W4A16_ASYM", "W8A16", "W2A16", "W8A8", "W4A8", "FP8", "FP8_BLOCK")),
        *((name, {}) for name in ("NVFP4", "NVFP4A16", "MXFP4", "MXFP8")),
        ("W4A16_ASYM", {"strategy": "channel", "group_size": None}),
        ("W8A16", {"symmetric": False}),
        ("W8A8", {"symmetric": False}),
    ],
)
def test_compressed_tensors(tmp_path, preset, changes):
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = llama(torch.bfloat16), copy.deepcopy(quantization.preset_name_to_scheme(preset, ["Linear"]))
    settings = scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in [module for module in model.modules() if hasattr(module, "weight_scale")]:
        weight = layer.weight.data.copy_(uneven(*layer.weight.shape))
        rows, columns = (*layer.weight_scale.shape, 1)[:2]
        blocks = weight.view(rows, len(weight) // rows, columns, -1)
        second = None
        if hasattr(layer, "weight_global_scale"):
            second = layer.weight_global_scale.data.copy_(generate_gparam(weight.min(), weight.max()))
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, second)
        layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data.copy_(zero.view_as(layer.weight_zero_point))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)
    agree(tmp_path, model.state_dict())


@pytest.mark.parametrize("kind", ["NVFP4", "MXFP4", "MXFP8"])
def test_modelopt_tensors(tmp_path, kind):
    cls = getattr(pytest.importorskip("modelopt.torch.quantization.qtensor"), f"{kind}QTensor")
    size = {"NVFP4": [16], "MXFP4": [32], "MXFP8": []}[kind]
    packed, scales, *second = cls.quantize(uneven(ROWS, COLUMNS), *size)
    expected = packed.dequantize(scale=scales, double_scale=next(iter(second), None), block_sizes={-1: [*size, 32][0]})
    stored = {"weight": packed._quantized_data, "weight_scale": scales.view(ROWS, -1)}
    same(read(tmp_path, stored | ({"weight_scale_2": second[0]} if second else {})), expected)


@pytest.mark.parametrize(("recipe", "error"), [("NVFP4_DEFAULT_CFG", 0.12), ("INT8_WEIGHT_ONLY_CFG", 0.01)])
def test_modelopt_folders(tmp_path, recipe, error):
    """Its NVFP4 layers compute only on CUDA, so the weights are compared with those before quantizing."""
    quantization = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    model = llama(torch.bfloat16)
    model.config.architectures = [type(model).__name__]
    before = copy.deepcopy(model.state_dict())
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(torch.randint(64, (2, 16))))
    export_hf_checkpoint(model, export_dir=tmp_path)
    loaded = headrace.from_pretrained(tmp_path, device="cpu", ram="min")
    assert is_packed(loaded.model.layers[0].mlp.down_proj.weight)
    assert all((value - before[key]).norm() <= error * value.norm() for key, value in loaded.state_dict().items())


@pytest.mark.parametrize(
    ("layout", "options", "fields"),
    [
        ("TensorCoreNVFP4Layout", {}, {"format": "nvfp4"}),
        ("TensorCoreMXFP8Layout", {}, {"format": "mxfp8"}),
        ("TensorWiseINT8Layout", {}, {"format": "int8_tensorwise"}),
        ("TensorWiseINT8Layout", {"per_channel": True}, {"format": "int8_tensorwise"}),
        (
            "TensorWiseINT8Layout",
            {"per_channel": True, "convrot": True},
            {"format": "int8_tensorwise", "convrot": True},
        ),
    ],
)
def test_comfyui(tmp_path, layout, options, fields):
    packed = pytest.importorskip("comfy_kitchen.tensor").QuantizedTensor.from_float(
        uneven(ROWS, COLUMNS), layout, **options
    )
    found = read(tmp_path, packed.state_dict("weight") | {"comfy_quant": marker(**fields)})
    # Its decoder takes the rotation's sums in another order.
    (torch.testing.assert_close if "convrot" in options else same)(found, packed.dequantize())


@pytest.mark.parametrize("kind", ["qint8", "qfloat8"])
def test_quanto(tmp_path, kind):
    quanto = pytest.importorskip("optimum.quanto")
    model = quanto.QuantizedModelForCausalLM.quantize(llama(torch.bfloat16), weights=kind, exclude="lm_head")
    model.save_pretrained(tmp_path)
    values = dict(model._wrapped.named_parameters())
    agree(tmp_path, {key: value.dequantize() if hasattr(value, "qtype") else value for key, value in values.items()})


def test_quantos_own_modules_load_their_tensors_themselves(tmp_path):
    quanto = pytest.importorskip("optimum.quanto")
    frozen, fresh = (nn.Sequential(nn.Linear(COLUMNS, ROWS)) for _ in range(2))
    for model in (frozen, fresh):
        quanto.quantize(model, weights=quanto.qint8)
    quanto.freeze(frozen)
    headrace.offload(fresh, checkpoint=save(frozen, tmp_path / "file"), device="cpu")
    same(fresh[0].weight._data.clone(), frozen[0].weight._data)


def on_a_grid(bits, groups, lowest_zero=0):
    """A layer whose weights are exactly codes times scales, with those scales and zero points."""
    count = int(groups.max()) + 1
    scales = 2.0 ** torch.randint(-9, -3, (ROWS, count))
    zeros = torch.randint(lowest_zero, 1 << bits, (ROWS, count)).float()
    layer = nn.Linear(COLUMNS, ROWS, bias=False)
    layer.weight.data = (torch.randint(1 << bits, (ROWS, COLUMNS)) - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


def test_autoawq(tmp_path, submodule):
    gemm = submodule("awq.modules.linear.gemm")
    layer, scales, zeros = on_a_grid(4, torch.arange(COLUMNS) // 128)
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 128, scales=scales.T, zeros=zeros.T)
    expected = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 128).T
    same(read(tmp_path, packed.state_dict(), dtype=torch.float16), expected)
    same(expected.float(), layer.weight.data)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("size", "act_order"), [(128, False), (32, True), (-1, False)])
def test_autogptq(tmp_path, submodule, bits, size, act_order):
    make = partial(submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear, bias=False)
    groups = (torch.randperm if act_order else torch.arange)(COLUMNS).int() // (size % (COLUMNS + 1))
    layer, scales, zeros = on_a_grid(bits, groups, lowest_zero=1)  # Its writer garbles a zero point of 0.
    packed = make(bits, size, COLUMNS, ROWS)
    packed.pack(layer, scales, zeros, groups)
    config = transformers.GPTQConfig(bits, group_size=size, desc_act=act_order).to_dict()
    same(read(tmp_path, packed.state_dict(), config), packed(torch.eye(COLUMNS)).T)
    same(packed(torch.eye(COLUMNS)).T, layer.weight.data)
