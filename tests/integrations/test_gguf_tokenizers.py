"""The tokenizer and the stop tokens that a GGUF file describes."""

import json
import os
import unicodedata
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from gguf_files.edit import FILES, edited

import headrace
from headrace import CheckpointError
from headrace.integrations.transformers.llama_cpp import vocabulary
from headrace.integrations.transformers.tokenizer import load_tokenizer

LLAMA_CPP = os.environ.get("LLAMA_CPP")
REAL = """command-r deepseek-coder deepseek-llm gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact
starcoder"""
TEXT = "It's 2102650 mills, THEY'LL grind!\n\n  été 日本語\t🌾 <|end|> x"
TEMPLATE = "{% for m in messages %}<\uff5cUser\uff5c>{{ m.content }}{{ eos_token }}{% endfor %}"


def described(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


@pytest.fixture(scope="module")
def trained():
    """A tokenizer of Qwen's kind, and the metadata that llama.cpp's converter would write for it."""
    plain = transformers.Qwen2Tokenizer().train_new_from_iterator([TEXT], 300, show_progress=False)
    plain.add_tokens([tokenizers.AddedToken(token, special=True) for token in ("<|end|>", "<\uff5cUser\uff5c>")])
    plain.add_tokens(["<think>"])
    plain.chat_template = TEMPLATE
    tokens = plain.convert_ids_to_tokens(list(range(len(plain))))
    added = {number: 3 if token.special else 4 for number, token in plain.added_tokens_decoder.items()}
    merges = [" ".join(pair) for pair in json.loads(plain.backend_tokenizer.to_str())["model"]["merges"]]
    types = [added.get(number, 1) for number in range(len(tokens))]
    metadata = described(model="gpt2", pre="qwen2", tokens=tokens, merges=merges, token_type=types)
    return plain, metadata | described(eos_token_id=plain.eos_token_id) | {"tokenizer.chat_template": TEMPLATE}


def test_a_files_tokenizer_equals_the_original(tmp_path, trained):
    plain, metadata = trained
    ours = load_tokenizer(edited("llama", tmp_path / "file", metadata))
    chat = [{"role": "user", "content": f"<think>{TEXT}"}]
    ids = ours.apply_chat_template(chat)["input_ids"]
    assert ids == plain.apply_chat_template(chat)["input_ids"] and ours(TEXT) == plain(TEXT)
    assert ours.decode(ids, skip_special_tokens=True) == plain.decode(ids, skip_special_tokens=True)
    ours.save_pretrained(tmp_path / "saved")
    assert load_tokenizer(tmp_path / "saved").apply_chat_template(chat)["input_ids"] == ids


@pytest.mark.parametrize("pre", [names.split()[0] for names in vocabulary._PRE_TOKENIZERS])
def test_every_way_of_cutting_text_keeps_all_of_it(trained, pre):
    tokenizer = vocabulary.tokenizer(trained[1] | described(pre=pre), "file", {})
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes():
    tokens = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    scores = [0.0] * 8 + [-3.0, -1.0, -2.0]
    metadata = described(model="llama", tokens=tokens, scores=scores, token_type=[2, 3, 6, 6] + [1] * 7, bos_token_id=1)
    tokenizer = vocabulary.tokenizer(metadata, "file", {})
    assert tokenizer.encode("abcé") == [1, 10, 9, 2, 3] and tokenizer.decode([10, 9, 2, 3]) == "abcé"
    bare = vocabulary.tokenizer(metadata | described(add_space_prefix=False, add_bos_token=False), "file", {})
    assert bare.encode("ab") == [8]


def test_a_tokenizer_that_cannot_be_built_comes_from_the_config(tmp_path, trained):
    plain, metadata = trained
    plain.save_pretrained(tmp_path / "original")
    for change, words in [
        ({"pre": "unheard-of"}, "'unheard-of'.*config="),
        ({"merges": None}, "lacks tokenizer.ggml.merges.*config="),
        ({"model": "rwkv"}, "'rwkv', is not read.*config="),
        ({"tokens": None}, "no tokenizer.*config="),
    ]:
        path = edited("llama", tmp_path / "file", metadata | described(**change))
        with pytest.raises(CheckpointError, match=words):
            load_tokenizer(path)
        assert load_tokenizer(path, config=tmp_path / "original")(TEXT) == plain(TEXT)
    with pytest.raises(CheckpointError, match="cannot be loaded"):
        load_tokenizer(edited("llama", tmp_path / "file", metadata | described(merges=["no such"])))


@pytest.mark.parametrize(
    ("markers", "types", "stops"),
    [
        (["<|im_end|>", "<|im_start|>", "</s>"], [3, 3, 1], [0, 1]),
        (["<|end|>", "</s>"], [3, 3], [0, 1, 2]),
        (["<|end|>", "<|return|>", "<|call|>"], [3, 3, 3], [0, 2, 3]),
    ],
)
def test_stop_tokens_are_known_by_their_text(markers, types, stops):
    assert vocabulary.stop_tokens(described(tokens=["end", *markers], token_type=[3, *types], eos_token_id=0)) == stops


def test_generation_stops_at_the_end_of_a_turn(tmp_path):
    ids = torch.tensor([[1, 5]])
    free = headrace.from_pretrained(FILES / "qwen3.gguf", device="cpu").generate(ids, max_new_tokens=4)[0].tolist()
    unused = min(set(range(32)) - set(free))
    path = edited("qwen3", tmp_path / "file", described(eos_token_id=unused, eot_token_id=free[2]))
    assert headrace.from_pretrained(path, device="cpu").generate(ids, max_new_tokens=4)[0].tolist() == free[:3]


@pytest.mark.skipif(not LLAMA_CPP, reason="it needs llama.cpp's test vectors: make test-gguf")
@pytest.mark.parametrize("name", REAL.split())
def test_real_vocabularies_give_llama_cpps_tokens(name):
    tokenizer = load_tokenizer(path := Path(LLAMA_CPP) / "models" / f"ggml-vocab-{name}.gguf")
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=False):
        if "qwen" not in name or unicodedata.is_normalized("NFC", text):  # Qwen's own composes accents, as ours does.
            assert tokenizer.encode(text, add_special_tokens=False) == [int(number) for number in line.split()]
            assert tokenizer.decode(tokenizer.encode(text, add_special_tokens=False)) == text
