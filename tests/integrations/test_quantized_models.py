"""Whole models whose safetensors files are quantized, through `from_pretrained` and `offload(checkpoint=)`."""

import json
from functools import partial

import pytest
import torch
import transformers
from helpers import budgets, same, save
from quantization.by_hand import E4M3, E8M0, SCHEMES, exponents, marker, quantized
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import headrace
from headrace import CheckpointError
from headrace.integrations.hub import Repository
from headrace.tensors.lazy import is_packed

IDS = torch.tensor([[1, 5, 9, 50, 7]])
SIZES = {"hidden_size": 128, "num_hidden_layers": 1, "vocab_size": 64, "head_dim": 64, "num_experts_per_tok": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def saved_model(folder, kind, **sizes):
    """The tensors of a new model, under the names that it is published with."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return {key: value.clone() for key, value in headrace.open_checkpoint(folder).items()}


def rewrite(folder, stored, values, quantization):
    """Puts `stored` in the folder, and returns the plain model that has `values`."""
    save(values, folder / "model.safetensors")
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    plain.load_state_dict({key: value.clone() for key, value in plain.state_dict().items()}, assign=True)
    (folder / "model.safetensors").unlink()
    save(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return plain


def check(load, plain, device, stored):
    for fused in (False, True):
        check_one(load(fused=fused, **budgets(device, "min")), plain, device, stored, fused)


def check_one(model, plain, device, stored, fused):
    """The values are the plain model's, and one token reads only some of the experts, packed."""
    handle, plain = headrace.handle(model), plain.to(device)
    experts = sum(value.nbytes for key, value in stored.items() if ".experts." in key)
    before = handle.stats().bytes_read
    with torch.no_grad():
        model(IDS[:, :1].to(device))
        assert 0 < handle.stats().bytes_read - before < experts / 2
        (torch.testing.assert_close if fused else same)(model(IDS.to(device)).logits, plain(IDS.to(device)).logits)
    same(dict(model.state_dict()), dict(plain.state_dict()))
    assert is_packed(model.model.layers[0].mlp.experts.gate_up_proj) and handle.stats().bytes_spilled == 0


@pytest.mark.parametrize("through", ["from_pretrained", "offload"])
def test_gpt_oss(device, tmp_path, through):
    stored = saved_model(tmp_path, "gpt_oss", num_local_experts=32, intermediate_size=160)
    values = dict(stored)
    for key in [key for key in stored if key.endswith("_proj")]:
        experts, columns, rows = stored.pop(key).shape
        blocks = stored[f"{key}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = stored[f"{key}_scales"] = exponents(experts * rows, columns)[0].view(experts, rows, -1)
        values[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    plain = rewrite(tmp_path, stored, values, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})

    def offloaded(**options):
        with headrace.empty_weights():
            model = type(plain)(plain.config).eval()
        headrace.offload(model, checkpoint=tmp_path, **options)
        return model

    check(offloaded if through == "offload" else partial(headrace.from_pretrained, tmp_path), plain, device, stored)


@pytest.mark.skipif(not hasattr(Fp8Dequantize, "_unpack_fp4"), reason="this transformers has no DeepSeek V4 in fp4")
def test_deepseek_v4_has_fp4_experts_beside_fp8(device, tmp_path):
    sizes = {"n_routed_experts": 32, "moe_intermediate_size": 128, "q_lora_rank": 128, "o_lora_rank": 128}
    state = saved_model(tmp_path, "deepseek_v4", **sizes, o_groups=1, mlp_layer_types=["moe"], expert_dtype="fp4")
    stored, values = quantized(state, "deepseek", lambda key: ".experts." in key)
    for key in [key for key in state if ".wq_" in key or ".wo_" in key or "shared_experts" in key]:
        stored[key] = (state[key] * 256).to(E4M3)
        stored[key.removesuffix("weight") + "scale"] = torch.full((1, 1), 2.0**-8).to(E8M0)
    for key in [key for key in state if stored[key].dtype.itemsize == 1]:
        scales = stored[key.removesuffix("weight") + "scale"]
        values[key] = Fp8Dequantize(None)._dequantize_one(stored[key], scales, torch.float32)
    assert {value.dtype for value in stored.values()} >= {torch.int8, E4M3}
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    plain = rewrite(tmp_path, stored, values, quantization)
    check(partial(headrace.from_pretrained, tmp_path), plain, device, stored)


@pytest.mark.parametrize("scheme", ["awq", "modelopt-nvfp4", "gptq-act-order"])
def test_experts_that_are_stored_one_by_one(device, tmp_path, scheme):
    state = saved_model(tmp_path, "qwen3_moe", num_experts=32, moe_intermediate_size=128)
    stored, values = quantized(state, scheme, lambda key: "_proj" in key)
    plain = rewrite(tmp_path, stored, values, SCHEMES[scheme][1])
    check(partial(headrace.from_pretrained, tmp_path), plain, device, stored)


@pytest.mark.parametrize(
    ("tensors", "name"),
    [
        ({"weight": torch.ones(128, 16, dtype=torch.uint32), "biases": torch.ones(128, 2)}, "MLX"),
        ({"W_q": torch.ones(32, 256, dtype=torch.uint8), "scale": torch.ones(256)}, "HQQ"),
        ({"weight": torch.ones(128, 64, dtype=torch.uint8), "weight.absmax": torch.ones(256)}, "bitsandbytes"),
        ({"weight": torch.ones(128, 96, dtype=torch.int8), "comfy_quant": marker(format="w6a8_int8")}, "w6a8_int8"),
        ({"up_proj": torch.ones(2, 8, 8, dtype=torch.uint8), "up_proj_weight_scale_2": torch.ones(())}, "NVFP4"),
        ({"weight": torch.ones(128, 128).to(E4M3), "weight_quantizer._scale": torch.ones(())}, "weight_quantizer"),
    ],
)
def test_what_only_the_tensors_give_away_is_refused_by_name(tmp_path, tensors, name):
    stored = saved_model(tmp_path, "llama", intermediate_size=128)
    del stored[(module := "model.layers.0.mlp.up_proj.") + "weight"]
    save(stored | {module + key: value for key, value in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=name):
        headrace.from_pretrained(tmp_path)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "hqq"}, "'hqq'"),
        ({"group_size": 64, "bits": 4}, "'mlx'"),
        ({"quant_method": "awq", "version": "GEMV"}, "'awq' in the format 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "'gptq' at 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "'w4a8_awq'"),
        ({"quant_method": "quanto", "weights": "int4"}, "'quanto' in the format 'int4'"),
        (compressed(num_bits=6), "at 6 bits"),
        (compressed(num_bits=4) | {"transform_config": {"config_groups": {}}}, "'transform_config'"),
        (compressed(num_bits=8) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "malformed"),
    ],
)
def test_what_is_not_read_is_refused_by_name_before_the_weights_are_fetched(tmp_path, monkeypatch, quantization, name):
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "quantization_config": quantization}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(Repository, "weights", lambda *_: pytest.fail("The weights were asked for."))
    with pytest.raises(CheckpointError, match=name):
        headrace.from_pretrained(tmp_path)
