"""A real server on loopback, in this process, and a model that says what it is told to."""

import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import openai
import torch
import transformers
from tokenizers import pre_tokenizers

from headrace.generation.memory import Memory
from headrace.server.service import Service

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TEMPLATE = (
    "{% if tools %}Use <tool_call>: {{ tools | tojson }}{% endif %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments.city }}{% endfor %}|{% endfor %}"
    "assistant:{% if enable_thinking %}<think>{% endif %}"
)
END = 256
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}


def byte_tokenizer(template=TEMPLATE):
    vocabulary = {letter: index for index, letter in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.chat_template = template
    return tokenizer


def tiny(kind="Llama", **config):
    torch.manual_seed(0)
    cls = getattr(transformers, f"{kind}ForCausalLM")
    settings = {"vocab_size": 257, "num_key_value_heads": 1, "initializer_range": 0.5, "max_position_embeddings": 1024}
    tokens = {"eos_token_id": None, "bos_token_id": None, "pad_token_id": 0}
    return cls(cls.config_class(**SIZES | settings | tokens | config)).eval()


def vision_model():
    tokenizer = byte_tokenizer(None)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = "{% for m in messages %}{% for p in m.content %}{{ p.text or '<image>' }}{% endfor %}|{% endfor %}"
    eyes = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    processor = transformers.LlavaProcessor(
        eyes, tokenizer, 4, "default", chat_template=template, num_additional_image_tokens=1
    )
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4, initializer_factor=9.0)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=tiny(vocab_size=258).config, image_token_index=257
    )
    return transformers.LlavaForConditionalGeneration(config).eval(), processor


def plain(model, prompt, count=8, **settings):
    """What `generate` says."""
    tokenizer = byte_tokenizer()
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=count, **settings)[0, inputs.input_ids.shape[1] :]
    return tokenizer.decode(tokens, skip_special_tokens=True)


@contextmanager
def saying(model, text):
    """The next answer is `text`, and then the end."""
    script = iter([*byte_tokenizer()(text).input_ids, END])

    def steer(module, arguments, logits):
        logits[..., next(script, END)] = 1e4

    model.generation_config.eos_token_id = END
    with model.lm_head.register_forward_hook(steer):
        yield
    model.generation_config.eos_token_id = None


@dataclass
class Served:
    service: Service
    client: openai.OpenAI
    model: Any
    memory: Memory | None

    def complete(self, prompt, count=8, **options):
        return self.client.completions.create(model="tiny", prompt=prompt, max_tokens=count, **options)

    def text(self, *args, **options):
        return self.complete(*args, **options).choices[0].text

    def chat(self, content="hi", **options):
        options.setdefault("messages", [{"role": "user", "content": content}])
        return self.client.chat.completions.create(model="tiny", **options)


@contextmanager
def serving(model, processor=None, cache="auto", api_key=None):
    memory = Memory(model, cache=cache) if hasattr(model, "forward") else None
    with socket.create_server(("127.0.0.1", 0)) as listener:
        service = Service("tiny", model, processor or byte_tokenizer(), memory, listener, api_key)
        thread = threading.Thread(target=service.run)
        thread.start()
        try:
            with openai.OpenAI(base_url=service.url, api_key=api_key or "none", max_retries=0, timeout=60) as client:
                yield Served(service, client, model, memory)
        finally:
            service.scheduler.stop()
            thread.join()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@contextmanager
def paused(model):
    """Holds the model at the start of its next pass. Gives the number of tokens in each pass."""
    gate, sizes = threading.Event(), []

    def wait(module, arguments):
        sizes.append(arguments[0].shape[1])
        assert gate.wait(60)

    with model.get_input_embeddings().register_forward_pre_hook(wait):
        try:
            yield gate, sizes
        finally:
            gate.set()
