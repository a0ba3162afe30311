"""Requests that share passes, prefixes and memory each get the answer that they would get alone."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import openai
import pytest
import torch
from server.serving import LINEAR, byte_tokenizer, paused, plain, serving, tiny, until

import headrace
from headrace.generation import memory as memory_module
from headrace.generation.costs import Costs
from headrace.generation.memory import Memory, MemoryFullError
from headrace.integrations.transformers import dense_products
from headrace.server import batch, ragged
from headrace.server.ragged import History, Ragged, Span

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

SLIDING = {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
BATCHED = {
    "Llama": {},
    "Mistral": {"sliding_window": 5},
    "Gemma2": SLIDING,
    "GptOss": SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


@pytest.mark.parametrize("kind", BATCHED)
def test_any_way_to_share_passes_gives_the_logits_of_each_sequence_alone(kind, monkeypatch):
    model, chance = tiny(kind, **BATCHED[kind]).float(), random.Random(0)
    monkeypatch.setattr(ragged, "SCORE_BYTES", 1000)
    runner = Ragged.of(model, Costs(model))
    sequences = {History(capacity=24): [chance.randrange(256) for _ in range(24)] for _ in range(3)}
    expected = {history: model(torch.tensor([tokens])).logits[0] for history, tokens in sequences.items()}
    while unfinished := [history for history in sequences if len(history.tokens) < 24]:
        starts = {history: len(history.tokens) for history in chance.sample(unfinished, min(2, len(unfinished)))}
        spans = [
            Span(history, at, sequences[history][at : at + chance.choice([1, 9])]) for history, at in starts.items()
        ]
        for history, logits in zip(starts, runner.run(spans), strict=True):
            torch.testing.assert_close(logits, expected[history][len(history.tokens) - 1], atol=1e-3, rtol=1e-3)


def test_a_model_whose_tokens_mix_outside_attention_is_found_out():
    model = tiny()
    model.model.layers[0].mlp.register_forward_hook(lambda module, arguments, out: out + out.roll(1, 1))
    assert Ragged.of(model, Costs(model)) is None and model.config._attn_implementation == "sdpa"


def test_a_model_that_ignores_positions_is_found_out():
    model = tiny()
    model.model.register_forward_pre_hook(
        lambda module, args, kwargs: (
            args,
            kwargs | {"position_ids": torch.arange(kwargs["input_ids"].shape[1])[None]},
        ),
        with_kwargs=True,
    )
    assert Ragged.of(model, Costs(model)) is None


def test_rounding_that_grows_with_depth_does_not_keep_a_model_from_the_batch():
    model = tiny()
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda module, arguments, out: out * (1 + 0.2 * torch.randn_like(out)))
    assert Ragged.of(model, Costs(model))


def test_a_request_joins_at_the_next_pass():
    model, prompts = tiny(), ["first", "second one", "x"]
    expected = [plain(model, prompt, 4) for prompt in prompts]
    with serving(model) as served, ThreadPoolExecutor() as pool, paused(model) as (gate, sizes):
        answers = [pool.submit(served.text, prompts[0], 4)]
        until(lambda: sizes)
        answers += [pool.submit(served.text, prompt, 4) for prompt in prompts[1:]]
        until(lambda: served.service.scheduler.load()["waiting"] == 2)
        gate.set()
        assert [answer.result() for answer in answers] == expected
    assert sizes == [5, 1 + 10 + 1, 3, 3, 2]


@pytest.mark.parametrize("stream", ["false", "true"])
@pytest.mark.parametrize("kind", ["Llama", "Qwen3_5"])
def test_a_client_that_leaves_ends_its_pass(kind, stream):
    model = tiny(kind, **LINEAR if kind == "Qwen3_5" else {})
    with serving(model) as served, paused(model) as (gate, sizes):
        body, address = f'{{"prompt": "abc", "stream": {stream}}}', urlsplit(served.service.url)
        with socket.create_connection((address.hostname, address.port)) as client:
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            client.sendall((head + body).encode())
            until(lambda: sizes)
        until(lambda: served.service.scheduler._served[0].is_cancelled)
        gate.set()
        until(lambda: not served.service.scheduler.load()["running"] and not served.memory.is_claimed)
        assert len(sizes) == 1 and served.text("abc")


@pytest.mark.parametrize("kind", ["Llama", "Qwen3_5"])
def test_a_prefix_is_not_computed_again(kind):
    model, prefix = tiny(kind, **LINEAR if kind == "Qwen3_5" else {}), "The mill race feeds the wheel. " * 4
    prompts = [prefix + ending for ending in ("Why?", "How?", "Why? And then the stones turn.")] + ["The end"]
    expected = [plain(model, prompt) for prompt in prompts]
    with serving(model) as served:
        assert bool(served.service.scheduler.batch) == (kind == "Llama")
        answers = [served.complete(prompt) for prompt in prompts]
    assert [answer.choices[0].text for answer in answers] == expected
    cached = [answer.usage.prompt_tokens_details.cached_tokens for answer in answers]
    assert cached[0] == 0 and min(cached[1:3]) >= len(prefix) - 16 and cached[3] <= 4


def test_requests_that_come_together_compute_their_prefix_once_and_hold_up_no_other():
    model, prefix = tiny(), "water " * 100
    with serving(model) as served, ThreadPoolExecutor() as pool, paused(model) as (gate, sizes):
        answers = [pool.submit(served.text, "x", 1)]
        until(lambda: sizes)
        answers += [pool.submit(served.text, prefix + ending, 2) for ending in "abc"]
        until(lambda: served.service.scheduler.load()["waiting"] == 3)
        answers.append(pool.submit(served.text, "y", 1))
        until(lambda: served.service.scheduler.load()["waiting"] == 4)
        gate.set()
        texts = [answer.result() for answer in answers]
    assert sum(sizes) < len(prefix) + 10 and texts[1:4] == [plain(model, prefix + ending, 2) for ending in "abc"]
    assert sizes[1] == len(prefix + "a") + len("y")


def test_many_requests_in_a_small_cache_are_neither_lost_nor_mixed_up(monkeypatch):
    """Some must step back and go on later, some are cancelled, and one kind makes the whole pass fail."""
    model, chance, limit = tiny(), random.Random(0), 160 * 256
    monkeypatch.setattr(batch, "BESIDE_ANSWERS", 8)
    prompts = [chance.choice(["", "a shared beginning "]) + f"{chance.getrandbits(40):x}" for _ in range(20)]
    expected = [plain(model, prompt, 40) for prompt in prompts]
    poison, held = byte_tokenizer()("!").input_ids[0], []

    def watch(module, arguments):
        running = served.service.scheduler.batch.running.values()
        held.append(served.memory.prefixes.nbytes + sum(history.nbytes for history in running))
        if poison in arguments[0]:
            raise RuntimeError("poison")

    def ask(prompt):
        if prompt.endswith(("0", "1")):
            served.complete(prompt, 99, stream=True).close()
        elif prompt.endswith(("2", "3")):
            with pytest.raises(openai.InternalServerError):
                served.text(prompt + "!")
        return served.text(prompt, 40)

    with serving(model, cache=str(limit)) as served, ThreadPoolExecutor(6) as pool, ExitStack() as hooks:
        hooks.enter_context(model.get_input_embeddings().register_forward_pre_hook(watch))
        assert list(pool.map(ask, prompts)) == expected
        until(lambda: not served.memory.is_claimed)
        with pytest.raises(openai.BadRequestError, match="160 tokens in all"):
            served.text("a" * 200)
    assert limit / 2 < max(held) <= limit


def test_the_weights_give_way_before_the_cache_grows_and_come_back(tmp_path, monkeypatch):
    tiny(hidden_size=256, intermediate_size=1024, num_hidden_layers=8).save_pretrained(tmp_path)
    model = headrace.from_pretrained(tmp_path, ram="40MB", device="cpu")
    handle, backend = headrace.handle(model), memory_module.backend_for(model.device, False)
    model(torch.tensor([[1]]))
    with monkeypatch.context() as patch:
        patch.setattr(type(backend), "memory", lambda self: (51 * 10**6 - handle.stats().ram_bytes, 10**9))
        memory = Memory(model, headroom="1MB")
    memory.claim("a", 30 * 10**6)
    assert handle.stats().ram_bytes <= handle.plan.budgets["ram"] <= 20 * 10**6
    with pytest.raises(MemoryFullError):
        memory.claim("b", 19_900_000)
    memory.claim("a", 0)
    assert handle.plan.budgets["ram"] == 40 * 10**6


def test_dense_products_by_the_kernels_are_as_near_the_truth_as_torch_s_own(monkeypatch):
    monkeypatch.setattr(dense_products, "SMALLEST_WEIGHT", 1)
    layer, x = torch.nn.Linear(512, 150).bfloat16(), torch.randn(1, 9, 512).bfloat16()
    with torch.no_grad():
        truth, own = torch.nn.functional.linear(x.double(), layer.weight.double(), layer.bias.double()), layer(x)
        headrace.offload(layer, ram="min", device="cpu")
        with dense_products.ByKernels():
            ours = layer(x)
    assert ours.dtype == own.dtype and (ours - truth).norm() <= 1.01 * (own - truth).norm()


def test_a_request_that_is_alone_uses_the_draft_and_the_cached_prefix(tmp_path):
    (original := tiny(hidden_size=128, intermediate_size=256, initializer_range=0.05)).save_pretrained(tmp_path)
    model = headrace.from_pretrained(tmp_path, draft="self", ram="min", device="cpu")
    torch.manual_seed(3)
    sampled = plain(original, "a mill", 24, do_sample=True)
    with serving(model) as served, ThreadPoolExecutor(2) as pool, paused(model) as (gate, sizes):
        pair = [pool.submit(served.text, prompt) for prompt in ("ab", "cd")]
        until(lambda: sum(served.service.scheduler.load().values()) == 2)
        gate.set()
        assert [answer.result() for answer in pair] == [plain(original, "ab"), plain(original, "cd")]
        sizes.clear()
        assert served.text("a mill", 24, temperature=1, seed=3) == sampled and len(sizes) < 12
        again = served.complete("a mill")
        assert again.choices[0].text == plain(original, "a mill") and again.usage.prompt_tokens_details.cached_tokens
