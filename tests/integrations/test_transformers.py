"""from_pretrained on many architectures, each against transformers' own loading."""

import json
import os
import shutil

import pytest
import torch
import transformers
from helpers import budgets, same, size_of
from safetensors.torch import load_file, save_file

import headrace

SMALL = {"hidden_size": 192, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 4}
TEXT = {**SMALL, "vocab_size": 256, "num_key_value_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQUENCES = {
    "d_model": 192,
    "vocab_size": 256,
    **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 2), ("ffn_dim", 192))},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
}
IDS = torch.arange(3, 10)[None]
ARCHITECTURES = {
    "LlamaForCausalLM": {**TEXT, "tie_word_embeddings": True},
    "Qwen2ForCausalLM": TEXT,
    "Gemma2ForCausalLM": {**TEXT, "head_dim": 48},
    "Phi3ForCausalLM": TEXT,
    "GPT2LMHeadModel": {"n_embd": 192, "n_layer": 2, "n_head": 4, "vocab_size": 256},
    "GPTNeoXForCausalLM": TEXT,
    "MambaForCausalLM": {"hidden_size": 192, "num_hidden_layers": 2, "vocab_size": 256},
    "MixtralForCausalLM": {**TEXT, "num_local_experts": 4},
    "Qwen3MoeForCausalLM": {**TEXT, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "GraniteMoeForCausalLM": {**TEXT, "num_local_experts": 4},
    "GptOssForCausalLM": {**TEXT, "num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 2},
    "T5ForConditionalGeneration": {"d_model": 192, "d_ff": 192, "num_layers": 2, "vocab_size": 256, "d_kv": 24},
    "BartForConditionalGeneration": SEQUENCES,
    "WhisperForConditionalGeneration": {**SEQUENCES, "max_source_positions": 50},
    "BertForMaskedLM": {**SMALL, "vocab_size": 256},
    "ViTForImageClassification": {**SMALL, "image_size": 32},
    "ResNetModel": {"embedding_size": 64, "hidden_sizes": [256, 256], "depths": [2, 2]},
    "Wav2Vec2Model": {**SMALL, "conv_dim": [128] * 3, "conv_stride": [5, 2, 2], "conv_kernel": [10, 3, 3]},
}


def inputs_for(model):
    generator = torch.Generator().manual_seed(0)
    shape = {"pixel_values": (1, 3, 32, 32), "input_features": (1, 80, 100), "input_values": (1, 800)}
    name = model.main_input_name
    main = IDS if name == "input_ids" else torch.randn(shape[name], generator=generator).to(model.dtype)
    inputs = {name: main, **({"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {})}
    return {name: value.to(model.device) for name, value in inputs.items()}


@torch.no_grad()
def agree(model, plain):
    for _ in range(2):
        same(model(**inputs_for(model))[0], plain(**inputs_for(plain))[0])


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")

    def folder_of(name="LlamaForCausalLM", shard="1GB"):
        folder = root / f"{name}-{shard}"
        if not folder.exists():
            cls = getattr(transformers, name)
            torch.manual_seed(0)
            cls(cls.config_class(**ARCHITECTURES[name])).save_pretrained(folder, max_shard_size=shard)
        return folder

    return folder_of


@pytest.fixture
def llama(saved, tmp_path):
    return shutil.copytree(saved(), tmp_path / "Llama é 1")


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures_run_and_save_as_the_plain_model_does(saved, device, tmp_path, name, dtype):
    folder = saved(name, "500kB" if dtype else "1GB")
    plain = getattr(transformers, name).from_pretrained(folder, dtype=dtype).to(device)
    model = headrace.from_pretrained(folder, dtype=dtype, **budgets(device, "min"))
    handle = headrace.handle(model)
    assert (type(model), model.device, model.dtype) == (type(plain), device, plain.dtype)
    assert [key for key, _ in model.named_parameters()] == [key for key, _ in plain.named_parameters()]
    agree(model, plain)
    assert handle.stats().bytes_spilled == 0
    assert handle.stats().bytes_read > size_of(plain) / 2
    model.save_pretrained(tmp_path / "ours")
    plain.save_pretrained(tmp_path / "theirs")
    same(*(load_file(tmp_path / each / "model.safetensors") for each in ("ours", "theirs")))


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM", "BartForConditionalGeneration"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}])
def test_generate(saved, device, name, options):
    plain = getattr(transformers, name).from_pretrained(saved(name)).to(device)
    model = headrace.from_pretrained(saved(name), **budgets(device, size_of(plain) // 2))
    same(*(each.generate(IDS.to(device), max_new_tokens=5, do_sample=False, **options) for each in (model, plain)))


@pytest.mark.parametrize("shard", ["1GB", "500kB"])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MixtralForCausalLM"])
def test_saving_over_the_folder_that_it_streams_from(saved, device, tmp_path, name, shard):
    folder = shutil.copytree(saved(name, "500kB"), tmp_path / "model")
    plain = getattr(transformers, name).from_pretrained(saved(name)).to(device)
    model = headrace.from_pretrained(folder, **budgets(device, "min"))
    for each in (model, plain):
        each.model.layers[1].self_attn.o_proj.weight.data.mul_(3)
    model.save_pretrained(folder, max_shard_size=shard)
    agree(model, plain)
    agree(headrace.from_pretrained(folder, device=device), plain)


def test_resizing_embeddings_and_training_with_checkpointing(saved, device):
    plain = transformers.LlamaForCausalLM.from_pretrained(saved()).to(device)
    model = headrace.from_pretrained(saved(), **budgets(device, size_of(plain) // 2))
    for each in (model, plain):
        torch.manual_seed(0)
        each.resize_token_embeddings(300, mean_resizing=False)
        each.gradient_checkpointing_enable()
        for module in each.modules():
            module.training = True  # Not train(), which refuses devices that transformers does not know.
        each(IDS.to(device), labels=IDS.to(device)).loss.backward()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    same(*([each.grad for each in one.parameters()] for one in (model, plain)))


def test_a_tied_weight_that_is_stored_twice_counts_once(llama, monkeypatch):
    monkeypatch.setattr("headrace.tensors.lazy.PART", 1000)
    state = load_file(llama / "model.safetensors")
    save_file({**state, "lm_head.weight": state["model.embed_tokens.weight"].clone()}, llama / "model.safetensors")
    model = headrace.from_pretrained(llama, ram="min", device="cpu")
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_loader_arguments_and_other_classes(llama):
    shutil.move(llama, llama.with_name("inner"))
    model = headrace.from_pretrained(
        str(llama.parent), subfolder="inner", attn_implementation="eager", use_cache=False, torch_dtype="float16"
    )
    assert (model.config._attn_implementation, model.config.use_cache, model.dtype) == ("eager", False, torch.float16)
    inner = llama.with_name("inner")
    assert type(headrace.from_pretrained(inner / "model.safetensors")) is transformers.LlamaForCausalLM
    assert type(headrace.from_pretrained(inner, model_class=transformers.AutoModel)) is transformers.LlamaModel
    judge = headrace.from_pretrained(inner, model_class=transformers.LlamaForSequenceClassification, num_labels=3)
    assert judge(IDS.to(judge.device)).logits.shape == (1, 3)
    assert headrace.handle(judge).missing_keys == ["score.weight"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rams": "1GB"}, "Did you mean 'ram'"),
        ({"attn_implementaton": "eager"}, "Did you mean 'attn_implementation'"),
        ({"device_map": "auto"}, "accelerate"),
        ({"model_class": "Nothing"}, "not a model class"),
    ],
)
def test_unknown_options_are_refused(llama, options, message):
    with pytest.raises(headrace.OptionError, match=message):
        headrace.from_pretrained(llama, **options)


def _set_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **values}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / "model.safetensors", 100_000), "model.safetensors"),
        (lambda folder: os.remove(folder / "model.safetensors"), "safetensors"),
        (lambda folder: os.remove(folder / "config.json"), "config.json is missing"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json cannot be read"),
        (lambda folder: _set_config(folder, num_hidden_layers=4), "lacks 'model.layers.3"),
        (lambda folder: _set_config(folder, intermediate_size=256), r"down_proj.weight' has shape \(192, 192\)"),
        (lambda folder: _set_config(folder, model_type="unheard_of"), "unheard_of"),
        (shutil.rmtree, "no such file or folder"),
    ],
)
def test_bad_folders_are_refused(llama, damage, message):
    damage(llama)
    with pytest.raises(headrace.CheckpointError, match=message):
        headrace.from_pretrained(llama)


def test_a_real_model_from_the_hub():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = headrace.from_pretrained(name, ram="120MB", device="cpu")
    plain = transformers.AutoModelForCausalLM.from_pretrained(name)
    ids = transformers.AutoTokenizer.from_pretrained(name)("A water mill is", return_tensors="pt").input_ids
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    same(model.generate(ids, **options).logits, plain.generate(ids, **options).logits)
    assert model.generation_config.eos_token_id == plain.generation_config.eos_token_id
    assert model.name_or_path == name
    stats = headrace.handle(model).stats()
    assert stats.peak_ram_bytes <= 120e6
    assert stats.bytes_read > 6 * (size_of(plain) - 120e6)
