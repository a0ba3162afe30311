"""Files from llama.cpp's own converter give the original's logits. `gguf_files/make.py` makes them."""

import os
import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf_files import make
from gguf_files.edit import FILES, check, edited
from helpers import same

import headrace
from headrace import CheckpointError
from headrace.integrations.transformers.llama_cpp import config, rope, scales
from headrace.integrations.transformers.llama_cpp.architectures import ARCHITECTURES
from headrace.integrations.transformers.llama_cpp.header import Header
from headrace.integrations.transformers.llama_cpp.tensors import translate
from headrace.quantization import products
from headrace.quantization.packed import packed_form
from headrace.tensors.lazy import is_packed, recipe_of

WIDE = os.environ.get("HEADRACE_WIDE_GGUF")
"""A folder that `make.py --wide` has filled."""
NAMES = list(make.cases(make.NARROW))


def load(path, **arguments):
    return headrace.from_pretrained(path, device="cpu", dtype="float32", **arguments)


def header_of(path):
    return Header((file := headrace.open_checkpoint(path)).metadata, file, "file")


@pytest.mark.parametrize("name", NAMES)
def test_a_file_alone_gives_the_originals_logits(name):
    check(load(FILES / f"{name}.gguf"), name)


@pytest.mark.parametrize(("kind", "has_halves"), [("Q8_0", False), ("F16", True), ("F32", None)])
def test_the_default_dtype_follows_the_files_types(tmp_path, kind, has_halves):
    code = gguf.GGMLQuantizationType[kind]
    most = {"rope_unused.weight": (gguf.quantize(np.zeros((1024, 64), np.float32), code), code)}
    model = headrace.from_pretrained(edited("mistral", tmp_path / "file", tensors=most), device="cpu")
    assert model.dtype == (torch.float32 if has_halves is None else products.default_dtype(model.device, has_halves))


def test_every_architecture_has_a_file():
    found = [config.architecture_of(header_of(FILES / f"{name}.gguf")) for name in NAMES]
    assert [(each.name, each.model_type) for each in ARCHITECTURES if each not in found] == []


@pytest.mark.skipif(not WIDE, reason="it needs llama.cpp's converter: make test-gguf")
@pytest.mark.parametrize("name", NAMES)
def test_a_quantized_file_streams_and_stays_packed(name):
    path = Path(WIDE) / f"{name}.gguf"
    model = load(path, ram="min")
    check(model, name, make.WIDE)
    stats = headrace.handle(model).stats()
    assert stats.bytes_read and not stats.bytes_spilled
    large = {key: weight for key, weight in model.named_parameters() if weight.nbytes >= 1 << 16}
    # The converter leaves these in float32.
    assert not [key for key, weight in large.items() if not is_packed(weight) and not re.search("altup|conv1d", key)]


def test_matrices_stay_packed_rows_through_every_layout():
    """Which is what products on packed bytes need. Only the keys of latent attention are stored transposed."""
    for name in ("llama-fused", "qwen3_next", "qwen3_5", "gpt_oss", "llama4", "granitemoeshared", "gpt2"):
        header = header_of(FILES / f"{name}.gguf")
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config.make(header, {})[0])
        for key, weight in translate(model, dict(header.tensors), "file").items():
            if "proj" in key and "bias" not in key:
                source, layout = recipe_of(weight[1] if weight.dim() == 3 else weight)
                assert packed_form(source)[1].matrix(layout) is not None, (name, key)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl_moe"])
def test_qwen_vl_is_a_text_encoder_with_its_own_class(name):
    original = make.original(name)
    model = load(FILES / f"{name}.gguf", config=original.config, model_class=type(original))
    check(model, name)
    assert type(model) is type(original) and not any("visual" in key for key in model.state_dict())
    with pytest.raises(CheckpointError, match="only the text model"):
        model.get_image_features(torch.zeros(4, 8), torch.tensor([[1, 2, 2]]))


def test_the_originals_config_may_be_multimodal_padded_and_quantized(tmp_path):
    text = make.original("gemma3").config.to_dict() | {"vocab_size": 40}
    quantized = {"quant_method": "bitsandbytes"}
    names = ["Gemma3ForConditionalGeneration"]
    transformers.Gemma3Config(text_config=text, quantization_config=quantized, architectures=names).save_pretrained(
        tmp_path
    )
    check(load(FILES / "gemma3.gguf", config=str(tmp_path)), "gemma3")


def test_offload_reads_a_file_into_an_empty_model():
    original = make.original("deepseek_v3")
    with headrace.empty_weights():
        model = type(original)(original.config).eval()
    headrace.offload(model, checkpoint=FILES / "deepseek_v3.gguf", device="cpu")
    check(model, "deepseek_v3")


def test_layers_that_predict_further_tokens_are_passed_over(tmp_path):
    more = {f"blk.2.{kind}.weight": np.ones((16, 32), np.float32) for kind in ("nextn.eh_proj", "attn_q")}
    check(load(edited("glm4_moe", tmp_path / "file", tensors=more)), "glm4_moe")


@pytest.mark.parametrize("name", ["gemma3n", "gemma4"])
def test_keys_and_values_of_layers_that_share_them_are_passed_over(tmp_path, name):
    more = {f"blk.2.attn_{kind}.weight": np.ones((16, 16), np.float32) for kind in ("k", "v", "k_norm")}
    check(load(edited(name, tmp_path / "file", tensors=more)), name)


@pytest.mark.parametrize(
    ("name", "metadata"),
    [
        ("deepseek_v2", {"deepseek2.expert_weights_norm": True}),
        ("glm4", {"glm4.rope.dimension_sections": [1, 1, 0, 0]}),
    ],
)
def test_other_models_under_a_known_name_are_refused(tmp_path, name, metadata):
    with pytest.raises(CheckpointError, match="a variant of"):
        load(edited(name, tmp_path / "file", metadata))


def test_deepseek_files_from_before_absorbed_attention(tmp_path):
    state = make.original("deepseek_v2").state_dict()
    tensors = {f"blk.{at}.attn_{kind}_b.weight": None for at in (0, 1) for kind in "kv"}
    tensors |= {
        f"blk.{at}.attn_kv_b.weight": state[f"model.layers.{at}.self_attn.kv_b_proj.weight"].numpy() for at in (0, 1)
    }
    lengths = {"key_length": 12, "value_length": 12, "key_length_mla": None, "value_length_mla": None}
    metadata = {f"deepseek2.attention.{key}": value for key, value in lengths.items()}
    check(load(edited("deepseek_v2", tmp_path / "file", metadata, tensors)), "deepseek_v2")


def test_gpt_oss_files_that_do_not_say_how_yarn_is_rounded(tmp_path):
    check(load(edited("gpt_oss", tmp_path / "file", {"gpt-oss.rope.scaling.yarn_truncate": None})), "gpt_oss")


@pytest.mark.parametrize(("name", "layers", "scalar"), [("gemma2", 46, 4), ("gemma3", 62, 4), ("gemma2", 42, 8)])
def test_gemma_27b_scales_its_queries_by_its_width(name, layers, scalar):
    header = header_of(FILES / f"{name}.gguf")
    tensors = dict(header.tensors) | {f"blk.{at}.attn_norm.weight": None for at in range(layers)}
    deep = Header(header.metadata | {f"{name}.block_count": layers}, tensors, "file")
    assert config.make(deep, {})[0].query_pre_attn_scalar == scalar


def test_llama_4s_scaling_of_positions_is_found():
    given = make.LLAMA_3 | {"high_freq_factor": 1.0, "factor": 16.0}
    plain, scaled = (
        transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(
            transformers.LlamaConfig(rope_parameters=dict(each))
        )
        for each in (make.ROPE, given)
    )
    metadata = {"general.architecture": "a", "a.rope.freq_base": 300.0, "a.attention.key_length": 128}
    assert rope.parameters(Header(metadata, {"rope_freqs.weight": plain.inv_freq / scaled.inv_freq}, "file")) == given


@pytest.mark.parametrize("shape", [(6, 128), (3, 6, 128)])
def test_a_scale_beside_nvfp4_blocks_is_applied(tmp_path, shape):
    kind, random = gguf.GGMLQuantizationType.NVFP4, np.random.default_rng(0)
    blocks = random.integers(0, 120, (*shape[:-1], 72), np.uint8)
    factors = random.random(shape[:-2] or 1, np.float32)
    path = edited(
        "llama", tmp_path / "file", tensors={"w.weight": (blocks, kind), "w.scale": factors, "w.input_scale": factors}
    )
    scales.fold(file := dict(headrace.open_checkpoint(path)), (), "file")
    wanted = torch.tensor(gguf.dequantize(blocks, kind) * factors.reshape(*shape[:-2], 1, 1))
    assert is_packed(file["w.weight"]) and not file.keys() & {"w.scale", "w.input_scale"}
    same(file["w.weight"].clone(), wanted)
    source, last = recipe_of(file["w.weight"]).source, wanted.view(-1, 6, 128)[-1]
    stored, packing = packed_form(source.slice(source.nbytes - last.nbytes, last.nbytes))
    matrix = packing.matrix(recipe_of(file["w.weight"].view(-1, 6, 128)[0]).layout)
    torch.testing.assert_close(
        products.linear(x := torch.randn(1, 128), matrix, stored.read()), x @ last.T, rtol=1e-4, atol=1e-2
    )


@pytest.mark.parametrize(
    ("metadata", "tensors", "words"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture 'rwkv7' are not read"),
        ({"llama.attention.head_count": None}, {}, "lacks llama.attention.head_count"),
        ({"llama.attention.head_count": "four"}, {}, "no valid config"),
        ({"llama.attention.head_count_kv": 0}, {}, "cannot be built"),
        ({"llama.attention.key_length": 16}, {}, "has shape"),
        ({"llama.block_count": 10**9}, {}, "the file has 2"),
        ({"llama.attention.causal": False}, {}, "not causal"),
        ({"llama.rope.scaling.type": "cubic", "llama.rope.scaling.factor": 2.0}, {}, "scaling of positions"),
        ({"prism.hadamard.version": 1}, {}, "Hadamard"),
        ({}, {"blk.1.attn_norm.weight": None}, "lacks 'model.layers.1.input_layernorm.weight'"),
        ({}, {"blk.1.attn_sinks.weight": np.ones(4, np.float32)}, "no place for 'blk.1.attn_sinks.weight'"),
        ({}, {"blk.1.attn_v.scale": np.ones(4, np.float32)}, "kind of scale"),
    ],
)
def test_what_is_not_read_is_refused_by_its_name(tmp_path, metadata, tensors, words):
    with pytest.raises(CheckpointError, match=words):
        load(edited("mistral", tmp_path / "file", metadata, tensors))
