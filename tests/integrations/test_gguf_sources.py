"""Finding a model: tags, folders, the hub and its cache."""

import shutil

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from fake_hub import TOKEN, FakeHub
from gguf_files import make
from gguf_files.edit import FILES, check, edited

import headrace
from headrace import CheckpointError, OptionError
from headrace.formats.locate import choose_gguf, gguf_models
from headrace.integrations.transformers.tokenizer import load_tokenizer

LETTERS = list("abcdefghijklmnopqrstuvwxyz012345")
VOCABULARY = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": LETTERS}
LISTING = [
    "m-Q4_K.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-UD-Q2_K_XL.GGUF",
    "m.f16.gguf",
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "mmproj-F16.gguf",
    "imatrix.gguf",
    "README.md",
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with FakeHub().serving() as hub:
        hub.folders["some/gguf"] = folder = tmp_path / "repository"
        edited("llama", folder / "m-Q4_K_M.gguf", VOCABULARY)
        edited("qwen3", folder / "Q8_0" / "m-Q8_0.gguf", VOCABULARY, split_max_tensors=10, small_first_shard=True)
        yield hub


def load(source, **arguments):
    return headrace.from_pretrained(source, device="cpu", dtype="float32", token=TOKEN, **arguments)


def weights(hub):
    return sorted(name for name in hub.downloaded if name.endswith((".gguf", ".safetensors")))


@pytest.mark.parametrize(
    ("tag", "at"),
    [("Q4_K", 0), ("q4_k_m", 1), ("UD-Q4_K_M", 2), ("Q2_K_XL", 3), ("F16", 4), ("bf16", 5), ("m.f16.gguf", 4)],
)
def test_a_tag_is_a_whole_word_in_any_case(tag, at):
    assert choose_gguf(gguf_models(LISTING), tag, "some/gguf") == LISTING[at]


def test_a_folder_needs_a_tag_only_with_several_models(tmp_path):
    shutil.copy(FILES / "llama.gguf", tmp_path / "m-Q4_0.gguf")
    shutil.copy(FILES / "qwen3.gguf", tmp_path / "mmproj-F16.gguf")
    (tmp_path / "config.json").write_text("{}")
    check(load(tmp_path), "llama")
    shutil.copy(FILES / "qwen3.gguf", tmp_path / "m-Q8_0.gguf")
    check(load(f"{tmp_path}: q8_0"), "qwen3")
    for source, words in [(tmp_path, "several GGUF models"), (f"{tmp_path}:Q5_0", "no GGUF model with the tag 'Q5_0'")]:
        with pytest.raises(CheckpointError, match=f"{words}.*'Q4_0', 'Q8_0'"):
            load(source)
    make.original("olmo2").save_pretrained(tmp_path)
    assert type(load(tmp_path)).__name__ == "Olmo2ForCausalLM"


def test_a_tag_downloads_one_model_with_all_its_parts_and_then_works_offline(hub):
    with pytest.raises(CheckpointError, match=r"several GGUF models.*'some/gguf:Q.*'Q8_0', 'Q4_K_M'"):
        load("some/gguf")
    check(load("some/gguf:Q8_0"), "qwen3")
    assert weights(hub) == [f"Q8_0/m-Q8_0-0000{number}-of-00004.gguf" for number in (1, 2, 3, 4)]
    check(load("some/gguf", gguf_file="m-Q4_K_M.gguf"), "llama")
    with pytest.raises(CheckpointError, match=r"no nope\.gguf"):
        load("some/gguf", gguf_file="nope.gguf")
    hub.is_reachable = False
    check(load("some/gguf:Q8_0", local_files_only=True), "qwen3")
    with pytest.raises(CheckpointError, match="only the files in the cache"):
        load("some/gguf:Q2_K", local_files_only=True)


def test_a_repository_with_one_model_needs_no_tag(hub):
    shutil.rmtree(hub.folders["some/gguf"] / "Q8_0")
    (hub.folders["some/gguf"] / "config.json").write_text("{}")
    check(load("some/gguf"), "llama")


@pytest.mark.parametrize("tag", ["Q4_K_M", "Q8_0"])
def test_a_plan_and_a_tokenizer_need_no_download(hub, tag):
    options = {"device": "cpu", "ram": "4MB", "disk_speed": "1GB/s", "token": TOKEN}
    remote = headrace.plan(f"some/gguf:{tag}", **options)
    assert remote.tiers == headrace.plan(f"{hub.folders['some/gguf']}:{tag}", **options).tiers
    assert load_tokenizer(f"some/gguf:{tag}", token=TOKEN).convert_tokens_to_ids("c") == 2
    assert not weights(hub)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"metadata": {"general.architecture": "rwkv7"}}, "'rwkv7' are not read"),
        ({"tensors": {"w": (np.zeros((1, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K)}}, "type Q8_K"),
    ],
)
def test_what_is_not_read_is_refused_before_its_download(hub, change, words):
    edited("llama", hub.folders["some/gguf"] / "m-IQ9.gguf", **change)
    with pytest.raises(CheckpointError, match=f"^some/gguf/m-IQ9.gguf.*{words}"):
        load("some/gguf:IQ9")
    assert not weights(hub)


def test_a_config_on_the_hub_gets_the_token_and_the_cache(hub, tmp_path):
    make.original("llama").save_pretrained(hub.folders.setdefault("some/original", tmp_path / "original"))
    check(load(FILES / "llama.gguf", config="some/original", cache_dir=tmp_path / "own"), "llama")
    assert "config.json" in hub.downloaded and not weights(hub) and not (tmp_path / "cache").exists()


def test_offline_a_cache_that_transformers_filled_is_enough(hub, tmp_path):
    folder = hub.folders["some/model"] = tmp_path / "model"
    (original := make.original("llama")).save_pretrained(folder)
    (folder / "results.json").write_text("{}")
    huggingface_hub.snapshot_download("some/model", allow_patterns="config.json", token=TOKEN)
    with pytest.raises(CheckpointError, match="not been downloaded in full"):
        load("some/model", local_files_only=True)
    type(original).from_pretrained("some/model", token=TOKEN)
    hub.is_reachable = False
    torch.testing.assert_close(make.output_of(load("some/model", local_files_only=True)), make.output_of(original))


def test_a_gguf_model_takes_a_draft_and_is_one(tmp_path):
    big, small = (edited(name, tmp_path / name, VOCABULARY) for name in ("qwen3_moe", "qwen3"))
    model, calls = load(big, draft=small), []
    model._headrace_draft.weights.register_forward_hook(lambda *_: calls.append(1))
    options = {"max_new_tokens": 6, "do_sample": False}
    assert torch.equal(model.generate(make.IDS, **options), load(big).generate(make.IDS, **options)) and calls
    with pytest.raises(OptionError, match="another vocabulary"):
        load(big, draft=FILES / "qwen3.gguf")


def test_a_folders_processor_and_a_pipelines_tokenizer(tmp_path):
    tokenizer = transformers.Qwen2Tokenizer(vocab={letter: at for at, letter in enumerate(LETTERS)}, merges=[])
    tokenizer.save_pretrained(tmp_path / "pipeline" / "tokenizer")
    (tmp_path / "pipeline" / "model_index.json").write_text("{}")
    assert load_tokenizer(tmp_path / "pipeline")("cab") == tokenizer("cab")
    transformers.LlavaProcessor(transformers.CLIPImageProcessor(), tokenizer).save_pretrained(tmp_path / "llava")
    assert isinstance(load_tokenizer(tmp_path / "llava"), transformers.LlavaProcessor)
    make.original("qwen3").save_pretrained(tmp_path / "bare")
    with pytest.raises(CheckpointError, match="no tokenizer files"):
        load_tokenizer(tmp_path / "bare")
