"""Other formats through `from_pretrained`, against the libraries' own loaders."""

import json

import diffusers
import gguf
import pytest
import torch
import transformers
from helpers import budgets, same, save
from quantization.by_hand import SCHEMES, quantized
from quantization.test_packed import held, scaled_state, write_gguf

import headrace
from headrace import CheckpointError
from headrace.tensors.lazy import is_packed

IDS = torch.tensor([[1, 5, 9, 200, 7]])
SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 256, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
NOT_READ = ("pad_token_id", "head_dim", "moe_intermediate_size", "query_pre_attn_scalar")
"""transformers' own loader does not take these from a GGUF file."""


def language_model(kind, **config):
    config |= {"query_pre_attn_scalar": 128} if "gemma" in kind else {}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **(EXPERTS if "moe" in kind else {}) | config)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def as_llama_cpp_writes(path, model, more=()):
    arch = model.config.model_type.removesuffix("_text").replace("_", "")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], 2)
    tensors = dict(more)
    for key, value in model.state_dict().items():
        if ".experts." in key:
            parts = key.rpartition(".")[2].split("_")[:-1]
            for part, piece in zip(parts, value.chunk(len(parts), 1), strict=True):
                tensors[f"blk.{key.split('.')[2]}.ffn_{part}_exps.weight"] = piece.contiguous()
        elif name := names.get_name(key, (".weight", ".bias")):
            value = value[0] if "inp_shexp" in name else value
            tensors[name] = value + torch.rand_like(value) * (value.dim() == 1)

    def describe(writer):
        for name, number in {
            "block_count": 2,
            "embedding_length": 256,
            "feed_forward_length": 256,
            "vocab_size": 256,
            "head_count": 2,
            "head_count_kv": 1,
            "key_length": 128,
            "rope_dimension_count": 128,
            **({"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 128} if "moe" in arch else {}),
        }.items():
            getattr(writer, f"add_{name}")(number)
        writer.add_token_list([str(number) for number in range(256)])

    write_gguf(path, tensors, "Q4_0", arch, describe)
    return path


def logits(model, device):
    with torch.no_grad():
        return model(IDS.to(device)).logits


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "gemma2", "gemma3_text", "phi3"])
def test_gguf_language_models_equal_those_of_transformers(device, tmp_path, kind):
    path = as_llama_cpp_writes(tmp_path / "model.gguf", original := language_model(kind))
    more = {name: getattr(original.config, name) for name in NOT_READ if hasattr(type(original.config), name)}
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, **more)
    model = headrace.from_pretrained(path, pad_token_id=0, dtype="float32", fused=False, **budgets(device, "min"))
    same(logits(model, device), logits(plain.to(device), device))
    assert type(model) is type(plain) and held(model) < path.stat().st_size * 1.05
    with headrace.empty_weights():
        empty = type(plain)(plain.config).eval()
    headrace.offload(empty, checkpoint=path, fused=False, **budgets(device, "min"))
    same(logits(empty, device), logits(plain, device))


def test_gguf_scaling_of_positions_is_kept(tmp_path):
    model = language_model("llama")
    as_llama_cpp_writes(tmp_path / "a.gguf", model, {"rope_freqs.weight": torch.full((64,), 4.0)})
    loaded = headrace.from_pretrained(tmp_path, gguf_file="a.gguf", device="cpu")
    same(loaded.model.rotary_emb.inv_freq * 4, model.model.rotary_emb.inv_freq)


@pytest.mark.parametrize("factor", [8.0, 32.0])
def test_llama_3_keeps_its_scaling_of_positions_when_saved(tmp_path, factor):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": factor, "original_max_position_embeddings": 1024}
    model = language_model("llama", rope_parameters=rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0})
    divisors = language_model("llama").model.rotary_emb.inv_freq / model.model.rotary_emb.inv_freq
    path = as_llama_cpp_writes(tmp_path / "a.gguf", model, {"rope_freqs.weight": divisors})
    headrace.from_pretrained(path, device="cpu").save_pretrained(tmp_path / "saved")
    same(type(model).from_pretrained(tmp_path / "saved").model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)
    with pytest.raises(CheckpointError, match="config="):
        headrace.from_pretrained(as_llama_cpp_writes(tmp_path / "b", model, {"rope_freqs.weight": divisors.flip(0)}))


def test_a_tokenizer_inside_a_text_encoders_file_is_passed_over(tmp_path):
    config = transformers.UMT5Config(vocab_size=128, d_model=128, d_ff=128, num_layers=1, num_heads=2)
    state = transformers.UMT5EncoderModel(config).state_dict() | {"spiece_model": torch.zeros(9, dtype=torch.uint8)}
    with headrace.empty_weights():
        model = transformers.UMT5EncoderModel(config)
    assert not headrace.offload(model, checkpoint=save(state, tmp_path / "file"), device="cpu").unexpected_keys


def quantized_folder(folder, model, quantization):
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_fp8_folders(device, tmp_path, kind):
    model = language_model(kind).bfloat16()
    quantized_folder(tmp_path / "fp8", model, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    state = {key: value.clone() for key, value in headrace.open_checkpoint(tmp_path / "fp8").items()}
    stored, values = scaled_state(state, "weight_scale_inv", block=(128, 128))
    save(stored, tmp_path / "fp8" / "model.safetensors")
    plain = type(model).from_pretrained(None, config=model.config, state_dict=values, dtype=torch.bfloat16)
    loaded = headrace.from_pretrained(tmp_path / "fp8", fused=False, **budgets(device, "min"))
    same(logits(loaded, device), logits(plain.to(device), device))
    assert (
        loaded.dtype == torch.bfloat16 and held(loaded) < 1.05 * (tmp_path / "fp8" / "model.safetensors").stat().st_size
    )


@pytest.mark.parametrize("width", [128, 512])
@pytest.mark.parametrize("kind", [{"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, {"load_in_8bit": True}])
def test_bitsandbytes_folders(tmp_path, kind, width):
    pytest.importorskip("bitsandbytes")
    config = transformers.LlamaConfig(**SIZES | {"hidden_size": width, "intermediate_size": width})
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "wide")
    options = {"quantization_config": transformers.BitsAndBytesConfig(**kind)}
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "wide", **options).save_pretrained(tmp_path / "packed")
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    for ram in ("min", "auto"):
        model = headrace.from_pretrained(tmp_path / "packed", device="cpu", ram=ram)
        assert headrace.handle(model).stats().bytes_spilled == 0
        for _ in range(2):
            same(logits(model, "cpu"), logits(plain, "cpu"))
    drafted = headrace.from_pretrained(tmp_path / "wide", device="cpu", draft=tmp_path / "packed")
    same(logits(drafted._headrace_draft.weights, "cpu"), logits(plain, "cpu"))


def test_bin_folders_and_storage_dtype(device, tmp_path):
    plain = language_model("llama", tie_word_embeddings=True)
    plain.config.architectures = [type(plain).__name__]
    plain.config.save_pretrained(tmp_path)
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    model = headrace.from_pretrained(tmp_path, **budgets(device, "min"))
    same(logits(model, device), logits(plain.to(device), device))
    narrow = headrace.from_pretrained(tmp_path, storage_dtype="fp8", **budgets(device, "min"))
    headrace.offload(plain, storage_dtype="fp8", **budgets(device, "min"))
    same(logits(narrow, device), logits(plain, device))
    assert narrow.lm_head.weight is narrow.model.embed_tokens.weight
    assert is_packed(narrow.lm_head.weight) and held(narrow) < 0.27 * held(model)


WAN_NAMES = {
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    "to_out.0": "o",
    "to_q": "q",
    "to_k": "k",
    "to_v": "v",
    "net.0.proj": "0",
    "net.2": "2",
    ".scale_shift_table": ".modulation",
    "scale_shift_table": "head.modulation",
    "proj_out": "head.head",
    "norm2": "norm3",
}


@pytest.fixture
def wan(tmp_path):
    """A small pipeline's folder, and its transformer's weights under their original names."""
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=64, text_dim=128, freq_dim=32, ffn_dim=256, num_layers=2
    )
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[False])
    config = transformers.UMT5Config(vocab_size=128, d_model=128, d_ff=128, num_layers=1, num_heads=2)
    encoder, scheduler = transformers.UMT5EncoderModel(config), diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.WanPipeline(
        tokenizer=None, text_encoder=encoder, vae=vae, scheduler=scheduler, transformer=transformer
    )
    pipeline.save_pretrained(tmp_path / "wan")
    state = {}
    for key, value in transformer.state_dict().items():
        for ours, theirs in WAN_NAMES.items():
            key = key.replace(ours, theirs)
        state[f"model.diffusion_model.{key}"] = value
    return tmp_path / "wan", state


@pytest.mark.parametrize("kind", ["safetensors", "fp8", "gguf", "comfy-nvfp4", "rotated"])
def test_single_files_alone_and_in_a_pipeline(device, tmp_path, wan, kind):
    folder, values = wan
    if kind == "gguf":
        values = write_gguf(tmp_path / "file", values)
    elif kind in SCHEMES:
        stored, values = quantized(values, kind, lambda key: "attn" in key)
        save(stored, tmp_path / "file")
    else:
        stored, values = scaled_state(values, "scale_weight") if kind == "fp8" else (values, values)
        save(stored, tmp_path / "file")
    cls = diffusers.WanTransformer3DModel
    plain = cls.from_single_file(dict(values), config=str(folder), subfolder="transformer").to(device)
    options = {"dtype": torch.float32, **budgets(device, "min")}
    alone = headrace.from_pretrained(tmp_path / "file", config=folder, **options)
    pipeline = headrace.from_pretrained(folder, transformer=tmp_path / "file", tokenizer=None, **options)
    with headrace.empty_weights():
        empty = cls.from_config(plain.config)
    headrace.offload(empty, checkpoint=tmp_path / "file", **options)
    inputs = [each.to(device) for each in (torch.randn(1, 16, 1, 4, 4), torch.tensor([5]), torch.randn(1, 3, 128))]
    for model in (alone, pipeline.transformer, empty):
        same(dict(model.state_dict()), dict(plain.state_dict()))
        with torch.no_grad():  # The last bits follow the alignment of the file.
            torch.testing.assert_close(model(*inputs).sample, plain(*inputs).sample)
        assert is_packed(model.blocks[0].attn1.to_q.weight) == (kind != "safetensors")


def test_a_whole_pipeline_in_one_file_and_a_gguf_text_encoder(tmp_path, wan):
    folder, state = wan
    plain = diffusers.WanPipeline.from_pretrained(folder, tokenizer=None)
    for prefix, model in {"vae.": plain.vae, "text_encoders.umt5xxl.transformer.": plain.text_encoder}.items():
        state |= {prefix + key: value + 1 for key, value in model.state_dict().items()}
    options = {"tokenizer": None, "device": "cpu"}
    pipeline = headrace.from_pretrained(save(state, tmp_path / "all"), config=folder, **options)
    for name in ("vae", "text_encoder", "transformer"):
        expected = {key: value + (name != "transformer") for key, value in getattr(plain, name).state_dict().items()}
        same(dict(getattr(pipeline, name).state_dict()), expected)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 1)
    state = {
        name: value
        for key, value in plain.text_encoder.state_dict().items()
        if (name := names.get_name(key, (".weight",)))
    }
    values = write_gguf(tmp_path / "encoder", state, arch="t5encoder")
    encoder = headrace.from_pretrained(folder, text_encoder=str(tmp_path / "encoder"), **options).text_encoder
    same(encoder.encoder.block[0].layer[1].DenseReluDense.wi_0.weight, values["enc.blk.0.ffn_gate.weight"])
    same(encoder.encoder.embed_tokens.weight, values["token_embd.weight"])


def test_a_single_file_of_no_known_model_asks_for_its_config(tmp_path):
    with pytest.raises(CheckpointError, match="config="):
        headrace.from_pretrained(save({"w": torch.ones(2)}, tmp_path / "file"))


@pytest.mark.parametrize("kind", ["gguf", "fp8", "storage"])
def test_experts_are_read_on_demand_from_packed_weights(device, tmp_path, kind):
    sizes = {"num_experts": 32, "num_experts_per_tok": 1}
    model, options = language_model("qwen3_moe", **sizes), {}
    model.save_pretrained(source := tmp_path / "model")
    if kind == "gguf":
        source, options = as_llama_cpp_writes(tmp_path / "model.gguf", model), {"config": source}
    elif kind == "fp8":
        save(scaled_state(dict(headrace.open_checkpoint(source)))[0], source / "model.safetensors")
    else:
        options = {"storage_dtype": "fp8"}
    options["dtype"] = torch.float32
    loaded = headrace.from_pretrained(source, fused=False, **options, **budgets(device, "min"))
    model.load_state_dict(headrace.from_pretrained(source, **options, device="cpu").state_dict())
    ids, handle = IDS[:, :1].to(device), headrace.handle(loaded)
    before = handle.stats().bytes_read
    with torch.inference_mode():
        same(loaded(ids).logits, model.to(device)(ids).logits)
    experts = loaded.model.layers[0].mlp.experts
    stored = sum(leaf.nbytes for each in experts.parameters() for leaf in each._storage.source.leaves())
    assert is_packed(experts.gate_up_proj) and 0 < handle.stats().bytes_read - before < stored
    stats, limits = handle.stats(), handle.plan.budgets
    assert stats.peak_ram_bytes <= limits["ram"] and stats.peak_vram_bytes <= limits.get("vram", 0)


def test_a_packed_model_is_saved_wide(tmp_path):
    path = as_llama_cpp_writes(tmp_path / "model.gguf", language_model("llama"))
    model = headrace.from_pretrained(path, device="cpu", ram="min", dtype="bfloat16", fused=False)
    model.save_pretrained(tmp_path / "saved")
    same(logits(type(model).from_pretrained(tmp_path / "saved"), "cpu"), logits(model, "cpu"))


def test_integer_weights_with_unknown_scales_are_refused_whatever_the_config_says(tmp_path):
    model = language_model("llama")
    model.save_pretrained(tmp_path)
    more = {"lm_head.weight": torch.ones(256, 256, dtype=torch.int8), "lm_head.step": torch.ones(())}
    save(model.state_dict() | more, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"lm_head\.weight"):
        headrace.from_pretrained(tmp_path)
