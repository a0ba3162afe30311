"""Quantized safetensors files in `offload(checkpoint=)`. test_writers.py has those of the programs themselves."""

import json

import pytest
import torch
from helpers import WIDTH, Net, budgets, same, save
from hypothesis import given, settings
from hypothesis import strategies as st
from quantization.by_hand import SCHEMES, marker, quantized
from safetensors.torch import save_file
from torch import nn

import headrace
from headrace import CheckpointError
from headrace.quantization import products
from headrace.quantization.packed import packed_form
from headrace.quantization.schemes.config import stated_beside, stated_in
from headrace.quantization.schemes.folding import fold_scales
from headrace.tensors.lazy import is_packed, recipe_of

CPU = torch.device("cpu")


def write(folder, stored, config):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return save(stored, folder / "model.safetensors")


def load(checkpoint, device=CPU, budget="min", depth=0, **options):
    with headrace.empty_weights():
        model = Net(depth)
    headrace.offload(model, checkpoint=checkpoint, **budgets(device, budget), **options)
    return model


def one_weight(scheme, rows, columns):
    stored, values = quantized({"weight": torch.empty(rows, columns)}, scheme)
    return fold_scales(stored, dict, "file", stated_in(SCHEMES[scheme][1]))["weight"], values["weight"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_stays_packed_and_gives_the_plain_result_in_every_tier(device, tmp_path, scheme):
    plain = Net(2)
    stored, values = quantized(plain.state_dict(), scheme)
    path, x = write(tmp_path, stored, SCHEMES[scheme][1]), torch.randn(3, WIDTH).to(device)
    plain.load_state_dict(values)
    for budget, dtype in (("min", torch.float32), ("8MB", torch.bfloat16)):
        model = load(path, device, budget, depth=2, dtype=dtype, fused=False)
        with torch.no_grad():
            same(model(x.to(dtype)), plain.to(device, dtype)(x.to(dtype)))
        same(dict(model.state_dict()), dict(plain.state_dict()))
        handle = headrace.handle(model)
        assert is_packed(model.head.weight) and handle.stats().bytes_spilled == 0
        assert sum(handle.plan.bytes_by_tier().values()) < 1.05 * path.stat().st_size


@settings(max_examples=30)
@given(
    st.sampled_from([name for name in SCHEMES if "act-order" not in name]),
    st.integers(1, 18),
    st.integers(1, 5),
    st.data(),
)
def test_any_part_of_a_weight_can_be_read_alone(scheme, height, width, data):
    weight, values = one_weight(scheme, 16 * height, 64 * width)
    start = data.draw(st.integers(0, values.numel() - 1))
    count = data.draw(st.integers(1, values.numel() - start))
    part = recipe_of(weight.bfloat16()).source.slice(2 * start, 2 * count)
    same(part.read().view(torch.bfloat16), values.bfloat16().view(-1)[start : start + count])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_products_can_be_taken_from_the_packed_bytes(scheme):
    weight, values = one_weight(scheme, 160, 256)
    source, layout = recipe_of(weight)
    packed, packing = packed_form(source)
    matrix, data, exact = packing.matrix(layout), packed.read(), values.double()
    x, gradient = torch.randn(2, 256, dtype=torch.float64), torch.randn(2, 160, dtype=torch.float64)
    torch.testing.assert_close(products.linear(x, matrix, data), x @ exact.T)
    torch.testing.assert_close(products.linear(gradient, matrix.T, data, x[0]), gradient @ exact + x[0])
    products.grouped_linear(x, matrix, [(data, 0, 2)], out := torch.empty_like(gradient))
    torch.testing.assert_close(out, x @ exact.T)
    same(products.rows(matrix, data, torch.tensor([159, 3])), values[[159, 3]])


@pytest.mark.parametrize("scheme", ["comfy-nvfp4", "comfy-mxfp8", "rotated"])
@pytest.mark.parametrize("listed_as", ["model.diffusion_model.head", "head"])
def test_comfyui_may_describe_its_layers_in_the_header(tmp_path, scheme, listed_as):
    stored, values = quantized(Net(0).state_dict(), scheme)
    fields = json.loads(bytes(stored.pop("head.comfy_quant").tolist()))
    fields = {"format": fields.pop("format"), "params": fields}
    stored = {f"model.diffusion_model.{key}": value for key, value in stored.items()}
    save_file(
        stored, path := tmp_path / "file", {"_quantization_metadata": json.dumps({"layers": {listed_as: fields}})}
    )
    for checkpoint in (path, dict(headrace.open_checkpoint(path))):
        same(dict(load(checkpoint, prefix="model.diffusion_model").state_dict()), values)


@pytest.mark.parametrize("header", ['{"layers": {"other": {"format": "int8_tensorwise", "convrot": true}}}', "{"])
def test_a_layer_that_the_header_does_not_describe_is_not_guessed_at(tmp_path, header):
    save_file(quantized(Net(0).state_dict(), "int8")[0], tmp_path / "file", {"_quantization_metadata": header})
    with pytest.raises(CheckpointError, match="unlisted"):
        load(tmp_path / "file")


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ("rotated", "comfy_quant"),
        ("comfy-nvfp4", "comfy_quant"),
        ("comfy-mxfp8", "comfy_quant"),
        ("smoothed-nvfp4", "pre_quant_scale"),
        ("compressed-zeros", "weight_zero_point"),
        ("compressed-act-order", "weight_g_idx"),
    ],
)
def test_a_dict_that_leaves_out_part_of_a_weight_is_refused(tmp_path, scheme, name):
    stored, values = quantized(Net(0).state_dict(), scheme)
    opened = dict(headrace.open_checkpoint(save(stored, tmp_path / "file")))
    same(dict(load(opened).state_dict()), values)
    with pytest.raises(CheckpointError, match=f"'{name}' beside it"):
        load({key: value for key, value in opened.items() if key != f"head.{name}"})


@pytest.mark.parametrize(
    ("scheme", "changes", "cause"),
    [
        ("int8", {"comfy_quant": marker(format="convrot_w4a4")}, "convrot_w4a4"),
        ("int8", {"comfy_quant": marker(convrot=True)}, "unnamed"),
        ("int8", {"comfy_quant": torch.zeros(9, dtype=torch.uint8)}, "not ComfyUI's description"),
        ("int8", {"comfy_quant": marker(format="int8_tensorwise", convrot=True)}, "groups of 256"),
        ("int8", {"weight_scale": None, "weight_scale_inv": torch.ones(2, 2)}, "weight_scale_inv"),
        ("int8", {"pre_quant_scale": torch.ones(WIDTH)}, "pre_quant_scale"),
        ("comfy-nvfp4", {"comfy_quant": marker(format="nvfp4", convrot=True)}, "rotated"),
        ("comfy-nvfp4", {"weight_scale": torch.ones(WIDTH, 12).to(torch.float8_e4m3fn)}, r"\(256, 12\) is needed"),
        ("modelopt-nvfp4", {"svdquant_lora_a": torch.ones(4, WIDTH)}, "svdquant_lora_a"),
        ("modelopt-nvfp4", {"weight_scale_2": torch.ones(3)}, "one number"),
        ("modelopt-nvfp4", {"weight_scale_2": None}, "weight"),
        ("mxfp4", {"weight_scale": torch.ones(WIDTH, 3, dtype=torch.uint8)}, "scales of shape"),
        ("mxfp4", {"weight": torch.ones(WIDTH, WIDTH)}, "comes with 'head.weight'"),
        ("compressed-int4", {"weight_packed": torch.ones(WIDTH, 18, dtype=torch.int32)}, "3 bits"),
        ("gptq", {"g_idx": torch.arange(WIDTH, dtype=torch.int32)}, "besides its 3"),
        ("awq", {"qweight": torch.ones(WIDTH, 5, dtype=torch.int32)}, "AWQ GEMM"),
        ("awq", {"act.scales": torch.ones(WIDTH)}, "activation function"),
        ("awq", {"qweight": torch.ones(4, 4, dtype=torch.int8), "wscales": torch.ones(1)}, "SVDQuant"),
        ("quanto", {"weight._data": None, "weight._data._data": marker(), "weight._shift": torch.ones(1)}, "quanto"),
    ],
)
def test_what_is_not_understood_is_refused_even_when_not_strict(tmp_path, scheme, changes, cause):
    stored = quantized(Net(0).state_dict(), scheme)[0] | {f"head.{name}": value for name, value in changes.items()}
    path = write(tmp_path, {key: value for key, value in stored.items() if value is not None}, SCHEMES[scheme][1])
    with pytest.raises(CheckpointError, match=cause):
        load(path, strict=False)


@settings(max_examples=150)
@given(st.sampled_from(list(SCHEMES)), st.data())
def test_a_part_of_any_shape_or_dtype_is_read_or_refused_and_nothing_else(scheme, data):
    stored, _ = quantized({"weight": torch.empty(32, 128)}, scheme)
    name = data.draw(st.sampled_from(sorted(stored)))
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 4, 16, 32, 128]), max_size=3))
    dtype = data.draw(st.sampled_from([stored[name].dtype] * 4 + [torch.float64, torch.int32, torch.uint8]))
    stored[name] = torch.ones(shape).to(dtype)
    try:
        folded = fold_scales(stored, dict, "file", stated_in(SCHEMES[scheme][1]))
    except CheckpointError as error:
        assert str(error).startswith("file: ")
    else:
        assert all(value.clone().shape == value.shape for value in folded.values())


@pytest.mark.parametrize("scheme", ["compressed-act-order", "gptq-act-order"])
def test_shapes_are_known_before_the_download(scheme):
    """A plan is made from files that have the real header, and zeros for the rest."""
    stored, _ = quantized(Net(0).state_dict(), scheme)
    hollow = {key: torch.zeros_like(value) for key, value in stored.items()}
    assert fold_scales(hollow, dict, "file", stated_in(SCHEMES[scheme][1]))["head.weight"].shape == (WIDTH, WIDTH)


def test_gptq_needs_its_config_and_heeds_it(tmp_path):
    stored, values = quantized(Net(0).state_dict(), "gptq")
    path = save(stored, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"quantize_config\.json"):
        load(path)
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 64}', encoding="utf-8-sig")
    same(fold_scales(stored, dict, "file", stated_beside(str(path))), values)
    with pytest.raises(CheckpointError, match="'rotation'"):
        load(write(tmp_path, stored, SCHEMES["gptq"][1] | {"rotation": "hadamard"}))


@pytest.mark.parametrize("scheme", ["awq", "int8", "compressed-nvfp4"])
def test_a_module_that_has_the_codes_itself_gets_them_as_they_are(tmp_path, scheme):
    stored, _ = SCHEMES[scheme][0](WIDTH, WIDTH)
    module = nn.Module()
    for name, value in stored.items():
        module.register_buffer(name, torch.zeros_like(value))
    headrace.offload(module, checkpoint=save(stored, tmp_path / "file"), device="cpu")
    same(dict(module.state_dict()), stored)
