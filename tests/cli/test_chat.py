"""`headrace run` for text: piped input, settings, the turns of a chat, long prompts, images and sound."""

import io
import json
import signal
import sys
import wave

import numpy as np
import pytest
import torch
import transformers
from cli.test_cli import PLAIN_TEMPLATE, answer, continuation, letter_tokenizer, refusal, run, save, tiny_model
from PIL import Image
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from server.serving import LINEAR, byte_tokenizer, plain, tiny, vision_model

from headrace.cli import chat, messages, terminal
from headrace.generation import memory, speech
from headrace.generation.text import Conversation

SWITCHED = PLAIN_TEMPLATE + "{% if enable_thinking %}t:{% endif %}"
SHORT = ("--max-new-tokens", 12)


@pytest.fixture(scope="module")
def model():
    return tiny_model(max_position_embeddings=64)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save(tmp_path_factory.mktemp("chat"), model, SWITCHED)


def test_piped_text_follows_the_prompt(tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path)
    byte_tokenizer(None).save_pretrained(tmp_path)
    expected = plain(model, "Sum up\n\n  café\nau lait", 12, suppress_tokens=(unprintable := list(range(94, 257))))
    common = (*SHORT, "--set", f"suppress_tokens={unprintable}")
    assert answer(tmp_path, "Sum up", *common, stdin="  café\r\nau lait\r\n".encode("utf-16")) == expected + "\n"
    assert answer(tmp_path, "-", *common, stdin="\ufeff \nSum up\n\n\ufeff  café\nau lait \n") == expected + "\n"
    assert "standard input is empty" in refusal(tmp_path, "-")
    assert "100,000 characters" in refusal(tmp_path, "a" * 100_000)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_piped_chat_is_read_as_editors_save_it(encoding, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café 上\r\n\r\nmore\rend".encode(encoding))))
    assert list(messages.read()) == ["café 上", "more", "end"]


def test_a_system_prompt_and_the_switch_for_thinking(model, folder):
    expected = continuation(model, "s:be|u:hi|a:t:")
    assert answer(folder, "hi", *SHORT, "--system", "be", "--think") == expected + "\n"
    row = answer(folder, "--prompts", "-", *SHORT, "--system", "be", "--think", stdin="hi")
    assert json.loads(row)["text"] == expected


def test_sampling_is_what_generate_does_with_those_settings(model, folder):
    inputs = letter_tokenizer()("u:hi|a:", return_tensors="pt")
    torch.manual_seed(3)
    tokens = model.generate(
        **inputs, max_new_tokens=12, do_sample=True, temperature=4.0, top_p=0.9, top_k=9, repetition_penalty=2.0
    )
    flags = ("--seed", 3, "--temperature", 4, "--top-p", 0.9, "--set", "top_k=9", "--set", "repetition_penalty=2")
    assert answer(folder, "hi", *SHORT, *flags) == letter_tokenizer().decode(tokens[0, 7:]) + "\n"


def test_what_a_model_cannot_take_is_refused(folder, tmp_path):
    assert "temprature" in refusal(folder, "hi", "--set", "temprature=2")
    assert "not a number" in refusal(folder, "hi", "--set", "top_k=many")
    assert "no such file" in refusal("m", "--audio", tmp_path / "absent.wav")
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    assert "takes no image" in refusal(folder, "hi", "--image", tmp_path / "a.png")
    assert "no switch" in refusal(save(tmp_path / "m", tiny_model(), PLAIN_TEMPLATE), "hi", "--no-think")


def test_a_full_context_is_said_and_the_chat_goes_on(model, folder):
    result = run(folder, *SHORT, stdin=f"hi\n{'a' * 60}\n/clear\nhi\n/bye\nmore")
    assert result.exit_code == 0 and result.stdout == 2 * (continuation(model, "u:hi|a:") + "\n")
    assert "context holds 64. Type /clear" in result.stderr


def test_the_editor_edits_and_takes_a_paste_whole(monkeypatch):
    if sys.platform == "win32":  # There, it draws only on a console.
        monkeypatch.setattr("prompt_toolkit.output.create_output", lambda stream: DummyOutput())
    keys = ["ab\x1b[Dx\r", "\x1b[200~one\r\ntwo\x1b[201~\r", "dropped\x03", "/exit\r", "/clear\r", "\x04"]
    with create_pipe_input() as keyboard, create_app_session(keyboard):
        keyboard.send_text("".join(keys))
        assert list(messages._typed()) == ["axb", "one\ntwo", "/clear"]


def test_ctrl_c_stops_the_answer_and_the_chat_remembers_it(model, folder, monkeypatch):
    def turns():
        yield from ("hi", "go")

    def out(text, write=terminal.out):
        write(text)
        said.append(text)
        if len(said) == 3:
            signal.raise_signal(signal.SIGINT)

    said = []
    monkeypatch.setattr(messages, "read", turns)
    monkeypatch.setattr(terminal, "out", out)
    monkeypatch.setattr(chat, "sys", type("Terminal", (), {"stdin": type("In", (), {"isatty": lambda: True})}))
    first, second = answer(folder, *SHORT).splitlines()
    assert first == continuation(model, "u:hi|a:", 3) and second == continuation(model, f"u:hi|a:{first}|u:go|a:")


@pytest.mark.parametrize("template", [PLAIN_TEMPLATE, PLAIN_TEMPLATE + "t:"], ids=["as written", "rewritten"])
@pytest.mark.parametrize("kind", ["Qwen3_5", "Jamba"])
def test_a_recurrent_model_keeps_its_state_between_turns(kind, template):
    mamba = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False}
    model = tiny(kind, vocab_size=28, **LINEAR if kind == "Qwen3_5" else mamba)
    conversation, long, opened = Conversation(model, letter_tokenizer(template), 4), "water" * 12, template[-2:]
    first, second, lengths = [], [], []
    conversation.answer(long, first.append, lambda count: None)
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])):
        conversation.answer("go", second.append, lambda count: None)
    ending = "a:t:" if opened == "t:" else "a:"
    assert "".join(second) == continuation(model, f"u:{long}|a:{''.join(first)}|u:go|{ending}", 4)
    assert sum(lengths) < len(long) or (kind, opened) == ("Jamba", "t:")


def test_a_long_prompt_is_read_in_chunks_and_shows_its_progress(model, folder, monkeypatch):
    sizes, forward = [], torch.nn.Embedding.forward
    prompts = ["water" * 8, "wheel"]
    expected = [continuation(model, f"u:{prompt}|a:") for prompt in prompts]
    monkeypatch.setattr(memory.Memory, "chunk", lambda self, length: 16)
    monkeypatch.setattr(chat, "LONG_PROMPT", 40)
    monkeypatch.setattr(torch.nn.Embedding, "forward", lambda self, x: sizes.append(x.numel()) or forward(self, x))
    result = run(folder, prompts[0], *SHORT)
    assert result.stdout == expected[0] + "\n" and "Reading 45 tokens: 36%" in result.stderr
    rows = answer(folder, "--prompts", "-", *SHORT, stdin="\n".join(prompts)).splitlines()
    assert [json.loads(row)["text"] for row in rows] == expected and max(sizes) == 16


def test_a_prompt_that_no_memory_could_hold_is_refused(folder, monkeypatch):
    monkeypatch.setattr(memory.Costs, "cache", lambda self, tokens: 10**15)
    assert "no room" in refusal(folder, "hi")


def test_a_vision_model_sees_the_image(tmp_path):
    model, processor = vision_model()
    model.generation_config.suppress_tokens = list(range(94, 258))
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    transparent, image = Image.new("RGBA", (8, 8)), Image.new("RGB", (8, 8), "white")
    for picture in (transparent, image):
        picture.paste("red", (0, 0, 2, 2))
    transparent.save(tmp_path / "a.png")
    tokens = model.generate(**processor(text="<image>what|", images=image, return_tensors="pt"), max_new_tokens=12)
    assert answer(tmp_path, "what", *SHORT, "--image", tmp_path / "a.png") == processor.decode(tokens[0, -12:]) + "\n"


@pytest.mark.skipif(sys.platform == "win32", reason="a colon is in the name")
def test_sound_is_read_at_the_rate_of_the_model(tmp_path):
    tone = np.sin(np.arange(44_100) * 2 * np.pi * 440 / 44_100)
    with wave.open(str(path := tmp_path / "a: tone.wav"), "wb") as file:
        file.setparams((2, 2, 44_100, 0, "NONE", ""))
        file.writeframes((np.repeat(tone, 2) * 2**14).astype("<i2").tobytes())
    processor = type("Processor", (), {"feature_extractor": transformers.WhisperFeatureExtractor()})
    sound = speech.read_sound(path, processor)
    assert len(sound) == 16_000 and np.abs(np.fft.rfft(sound)).argmax() == 440 and 0.49 < sound.max() < 0.51
