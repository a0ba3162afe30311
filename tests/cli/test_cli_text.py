"""`headrace run` with files of prompts, drafts and reports, and what it keeps out of its output."""

import json

import pytest
import torch
import transformers
from cli.test_cli import PLAIN_TEMPLATE, answer, continuation, refusal, save, tiny_model
from tqdm.auto import tqdm

import headrace
from headrace.cli import bars, files
from headrace.generation import batches

PROMPTS = ["abc", "z", "helloworld", "qq", "headrace"]


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("generation", [{}, {"eos_token_id": [3, 7]}, {"repetition_penalty": 5.0}, {"num_beams": 2}])
def test_a_batch_gives_each_prompt_its_own_answer(tmp_path, generation):
    model = tiny_model()
    model.generation_config.update(max_new_tokens=12, **generation)
    got = rows(answer(save(tmp_path, model), "--prompts", "-", "--batch-size", 3, stdin="\n".join(PROMPTS)))
    assert [(row["prompt"], row["text"]) for row in got] == [(each, continuation(model, each)) for each in PROMPTS]
    assert any(row["finished"] for row in got) == ("eos_token_id" in generation)


def test_each_answer_may_fill_its_own_context(tmp_path):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=28, n_positions=16, n_embd=32, n_layer=1, n_head=2, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config).eval()
    got = rows(answer(save(tmp_path, model), "--prompts", "-", stdin="\n".join(PROMPTS)))
    assert [row["text"] for row in got] == [continuation(model, each, 16 - len(each)) for each in PROMPTS]


def test_answers_go_to_a_file_and_never_over_the_prompts(tmp_path):
    model = tiny_model(max_position_embeddings=32)
    prompts, output = tmp_path / "prompts.txt", tmp_path / "answers.jsonl"
    common = (save(tmp_path, model, PLAIN_TEMPLATE), "--prompts", prompts, "--max-new-tokens", 12, "-o")
    prompts.write_text("\nhi\n")
    assert answer(*common, output) == ""
    assert "would overwrite" in refusal(*common, prompts)
    assert "not both" in refusal(*common, output, "hello")
    prompts.write_text("hi\n" + "a" * 40)
    assert "line 2: The prompt has 45 tokens" in refusal(*common, output)
    expected = {"line": 2, "prompt": "hi", "text": continuation(model, "u:hi|a:"), "finished": False}
    assert rows(output.read_text()) == [expected]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompts_are_read_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "p").write_bytes(newline.join(["café", " ", "a\u2028b ", ""]).encode(encoding))
    assert files.read_prompts(str(tmp_path / "p")) == {1: "café", 3: "a\u2028b"}


def test_a_legacy_encoding_is_refused_with_its_line(tmp_path):
    (tmp_path / "p").write_bytes("tea\ncafé\n".encode("cp1252"))
    assert "line 2 is not Unicode" in refusal("m", "--prompts", tmp_path / "p")


def test_a_batch_is_bounded_in_prompts_and_in_tokens():
    lengths = [1, 1, 1, 1, batches.MOST_PROMPT_TOKENS // 2, 1, 2 * batches.MOST_PROMPT_TOKENS]
    requests = [batches.Request(0, "", [0] * length, 1) for length in lengths]
    assert [len(batch) for batch in batches.in_batches(requests, 3)] == [3, 2, 1, 1]


def test_a_chat_with_a_draft_says_the_same(tmp_path):
    common = (save(tmp_path / "big", tiny_model(), PLAIN_TEMPLATE), "--max-new-tokens", 12)
    draft = save(tmp_path / "small", tiny_model(num_hidden_layers=1))
    expected = answer(*common, stdin="hi\nmore")
    assert [answer(*common, "--draft", kind, stdin="hi\nmore") for kind in (draft, "lookup")] == [expected] * 2


def test_a_report_is_written(tmp_path):
    answer(save(tmp_path, tiny_model()), "abc", "--max-new-tokens", 2, "--report", tmp_path / "run.json")
    assert json.loads((tmp_path / "run.json").read_text())["traceEvents"]


def test_only_a_bar_of_bytes_that_moves_is_shown(capsys):
    with bars.only_downloads():
        list(tqdm(range(3), desc="Fetching"))
        with tqdm(total=0, unit="B") as cached:
            cached.set_description("Download complete")
        assert not capsys.readouterr().err
        with tqdm(total=10, unit="B") as download:
            download.update(10)
            download.set_description("Download complete")
    list(tqdm(range(3), desc="Afterwards"))
    shown = capsys.readouterr().err
    assert "Download complete: 100%" in shown and "Afterwards" in shown


def test_running_out_of_memory_is_one_message(monkeypatch):
    def load(source, **options):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity")

    monkeypatch.setitem(vars(headrace), "from_pretrained", load)
    assert refusal("m").startswith("headrace: CUDA out of memory. Tried to allocate 2.00 GiB. Leave more room")
