"""OpenAI's own client against the server: answers, and what is refused."""

import base64
import http.client
import io
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest
import torch
import transformers
from doc_examples import examples_in
from PIL import Image
from server.serving import byte_tokenizer, paused, plain, saying, serving, tiny, until, vision_model
from typer.testing import CliRunner

import headrace
from headrace.cli import app
from headrace.server import guard, input_images

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALLS = "".join(f'\n<tool_call>{{"name": "weather", "arguments": {{"city": "{c}"}}}}</tool_call>' for c in "AB")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny(hidden_size=128, intermediate_size=256).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def twin(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture(scope="module")
def served(folder):
    with serving(headrace.from_pretrained(folder, ram="min", device="cpu")) as served:
        yield served


def send(served, method="POST", path="/v1/completions", body=b'{"prompt": "a", "max_tokens": 1}', **headers):
    connection = http.client.HTTPConnection(urlsplit(served.service.url).netloc, timeout=60)
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    response = connection.getresponse()
    assert not response.getheader("access-control-allow-origin")
    return response.status, json.loads(response.read())


def test_a_chat_says_what_generate_says(served, twin):
    assert [model.id for model in served.client.models.list()] == ["tiny"] and served.service.scheduler.batch
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": "hé"}]
    expected = plain(twin, prompt := "system:Be brief|user:hé|assistant:", 20)
    whole = served.chat(messages=messages, max_completion_tokens=20)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    *chunks, last = served.chat(messages=messages, max_tokens=20, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt.encode()), 20)
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1


@pytest.mark.parametrize(
    "settings", [{"temperature": 2.0}, {"top_p": 0.9, "top_k": 0}, {"min_p": 0.01, "repetition_penalty": 3.0}]
)
def test_a_seed_gives_the_sample_that_generate_gives(served, twin, settings):
    torch.manual_seed(7)
    expected = plain(twin, "abc", 20, do_sample=True, **settings)
    assert served.text("abc", 20, seed=7, extra_body=settings) == expected
    assert served.text("abc", 20, seed=8, extra_body=settings) != expected


def test_penalties_and_biases(served):
    bias = {byte_tokenizer()(letter).input_ids[0]: 100 for letter in "z"}
    assert served.text("abc", 3, logit_bias=bias) == "zzz"
    assert served.text("abc", 70, logit_bias=bias, frequency_penalty=2) != "z" * 70


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_ends_before_a_stop_string(served, stream):
    with saying(served.model, "één, twee. Drie"):
        answer = served.complete("a", 99, stop=["ee!", "e. D"], stream=stream)
        choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == ("één, twe", "stop")


def test_reasoning_and_tool_calls_are_set_apart(served):
    with saying(served.model, f"\nHmm.\n</think>\n\nOne moment.{CALLS}"):
        choice = served.chat(tools=[WEATHER], reasoning_effort="low").choices[0]
    script = f"<think>Hmm.</think>One moment.{CALLS}"
    with (
        saying(served.model, script),
        served.client.chat.completions.stream(
            model="tiny", messages=[{"role": "user", "content": "hi"}], tools=[WEATHER]
        ) as stream,
    ):
        streamed = stream.get_final_completion().choices[0]
    for got in (choice, streamed):
        message = got.message
        assert (message.reasoning_content, message.content, got.finish_reason) == ("Hmm.", "One moment.", "tool_calls")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"city": "A"}, {"city": "B"}]
    with saying(served.model, CALLS):
        assert len(served.chat(tools=[WEATHER], parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "rain"}
    usage = served.chat(messages=[choice.message, result], max_tokens=1).usage
    assert usage.prompt_tokens == len("assistant:One moment.weatherAweatherB|tool:rain|assistant:")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 2}, "n is not supported"),
        ({"logprobs": True}, "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"grammar": "root ::= 'a'"}, "grammar"),
        ({"tools": [WEATHER], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "f", "strict": True}}]}, "schema. Send false"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 10**9}, "1,024 tokens"),
        ({"logit_bias": {"257": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "a" * 1024}]}, "context holds 1,024"),
        ({"messages": [{"role": "user", "content": "a" * 10**5}]}, "characters"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "no images"),
    ],
)
def test_what_cannot_be_done_is_refused(served, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        served.chat(extra_body=options)


def test_what_changes_nothing_is_accepted(served):
    assert served.chat(max_tokens=1, n=1, user="me", stop=None, logprobs=False, response_format={"type": "text"}).id
    assert send(served, body=b'\xef\xbb\xbf{"prompt": ["a"],\r\n"max_tokens": 1}')[0] == 200


@pytest.mark.parametrize(
    ("request_", "status"),
    [
        ({"Host": "example.invalid:8000"}, 403),
        ({"Host": "127.0.0.1.example.invalid"}, 403),
        ({"Origin": "null"}, 403),
        ({"method": "OPTIONS", "Origin": "http://example.invalid"}, 403),
        ({"method": "GET", "path": "/health", "Sec_Fetch_Site": "cross-site"}, 403),
        ({"Content_Length": str(guard.MOST_BODY_BYTES + 1)}, 413),
        ({"body": b"{"}, 400),
        ({"body": b"[" * 100_000}, 400),
        ({"body": rb'{"prompt": "\ud800"}'}, 400),
        ({"body": b'{"prompt": "a", "temperature": NaN}'}, 400),
        ({"body": b'{"prompt": [257]}'}, 400),
        ({"body": b'{"prompt": ""}'}, 400),
        ({"body": b'{"prompt": "a", "model": "another"}'}, 404),
        ({"path": "/v1/images/generations"}, 404),
        ({"method": "GET"}, 405),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_an_error_in_the_usual_form(served, request_, status):
    got, body = send(served, **request_)
    assert got == status and body["error"]["message"]


def test_a_full_queue_refuses_at_once(served, monkeypatch):
    monkeypatch.setattr(guard, "MOST_REQUESTS", 1)
    with ThreadPoolExecutor() as pool, paused(served.model) as (gate, sizes):
        first = pool.submit(served.text, "a")
        until(lambda: sizes)
        with pytest.raises(openai.RateLimitError):
            served.text("b")
        assert send(served, "GET", "/health", None) == (200, {"status": "ok", "running": 1, "waiting": 0})
        gate.set()
        assert first.result()


def test_a_key_is_needed_for_all_but_health():
    with serving(tiny(), api_key="secret") as served:
        assert served.text("a") and send(served, "GET", "/health", None, Host="localhost")[0] == 200
        assert send(served)[0] == send(served, "GET", "/v1/models", None, Authorization="Bearer secre")[0] == 401


def data_url(colour, size=(8, 8), format="PNG"):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), format)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def test_images_come_as_data_and_are_never_taken_for_each_other(tmp_path, monkeypatch):
    model, processor = vision_model()

    def ask(*urls):
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return served.chat([*parts, {"type": "text", "text": "what"}], max_tokens=8).choices[0].message.content

    def expected(colour):
        inputs = processor(text="<image>what|", images=Image.new("RGB", (8, 8), colour), return_tensors="pt")
        return processor.decode(model.generate(**inputs, max_new_tokens=8)[0, -8:], skip_special_tokens=True)

    red, blue, words = expected("red"), expected("blue"), plain(model, "what|")
    Image.new("RGB", (8, 8)).save(path := tmp_path / "private.png")
    monkeypatch.setattr(input_images, "MOST_PIXELS", 1000)
    with serving(model, processor) as served, socket.create_server(("127.0.0.1", 0)) as bait:
        assert ask(data_url("red")) == red != blue == ask(data_url("blue")) and ask() == words
        addresses = [str(path), path.as_uri(), f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"]
        damaged = ["data:image/png;base64,abc", data_url("red", format="TIFF"), data_url("red", (40, 40))]
        for urls in [*([url] for url in addresses + damaged), [data_url("red")] * 9]:
            with pytest.raises(openai.BadRequestError):
                ask(*urls)
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_stopping_does_not_wait_for_the_vision_encoder():
    model, processor = vision_model()
    first, second = (module for module in model.modules() if type(module).__name__ == "CLIPEncoderLayer")
    second.register_forward_hook(lambda *_: reached.append(second))
    first.register_forward_hook(lambda *_: served.service.scheduler.stop())
    reached = []
    with serving(model, processor) as served, pytest.raises(openai.InternalServerError, match="shutting down"):
        served.chat([{"type": "image_url", "image_url": {"url": data_url("red")}}])
    assert not reached


def test_a_pipeline_draws_what_the_plain_one_does():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=4, **blocks)
    pipeline = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    expected = [pipeline(num_inference_steps=2, generator=torch.manual_seed(seed)).images[0] for seed in (5, 6)]
    headrace.offload(pipeline, device="cpu")
    with serving(pipeline) as served:
        drawn = served.client.images.generate(prompt="", n=2, extra_body={"seed": 5, "steps": 2}).data
        got = [Image.open(io.BytesIO(base64.b64decode(picture.b64_json))) for picture in drawn]
        assert [image.tobytes() for image in got] == [image.tobytes() for image in expected]
        for options in ({"prompt": "a cat"}, {"size": "9999x9999"}, {"response_format": "url"}):
            with pytest.raises(openai.BadRequestError):
                served.client.images.generate(**{"prompt": ""} | options)


def test_the_example_in_the_docs(served, capsys):
    page = (Path(__file__).parents[2] / "docs" / "server.md").read_text("utf-8")
    (program,) = (example.text for example in examples_in(page) if example.is_python)
    address = "http://127.0.0.1:8000/v1"
    assert program.count(address) == 1
    with saying(served.model, "Scattering."):
        exec(program.replace(address, served.service.url), {})
    assert capsys.readouterr().out == "Scattering."


def test_the_command_refuses_before_it_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for arguments, cause in [(["--host", "0.0.0.0"], "--api-key"), (["--api-key", " "], "empty"), ([], "--port")]:
            result = CliRunner().invoke(app, ["serve", str(tmp_path), "--port", port, *arguments])
            assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="it needs signals")
def test_the_command_serves_logs_no_prompt_and_ends_on_sigterm(tmp_path):
    tiny(max_position_embeddings=10**5).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    command = [sys.executable, "-m", "headrace", "serve", tmp_path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            url = next(line for line in process.stdout if line.startswith("Serving")).split()[-1]
            client = openai.OpenAI(base_url=url, api_key="none")
            stream = client.completions.create(model=tmp_path.name, prompt="private", max_tokens=90_000, stream=True)
            next(stream)
        finally:
            process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        log = process.stdout.read()
    assert process.returncode == 0 and "private" not in log and "Traceback" not in log
