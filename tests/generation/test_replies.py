"""Tokens to text, reasoning and tool calls, a byte at a time."""

import json
import random
import re

import pytest
from server.serving import byte_tokenizer

from headrace.generation import dialects
from headrace.generation.prompts import Template
from headrace.generation.replies import ChatReply, Reply, joined

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}}}]
JSON = '{"n": 1, "s": "é}"}'
ANSWERS = {
    "<tool_call>": f'<think>\nHm\n</think>\n\n<tool_call>\n{{"name": "f", "arguments": {JSON}}}\n</tool_call>',
    "<tool_call><parameter=": "<think>Hm</think><tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n"
    "<parameter=s>\né}\n</parameter>\n</function>\n</tool_call>",
    "<seed:think><parameter=": "<seed:think>Hm</seed:think><seed:tool_call>\n<function=f>\n<parameter=n>1</parameter>\n"
    "<parameter=s>é}</parameter>\n</function>\n</seed:tool_call>",
    "<tool_call><arg_key>": "\n<think>Hm</think>\n<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n"
    "<arg_key>s</arg_key><arg_value>é}</arg_value>\n</tool_call>",
    "<|channel>thought<|tool_call>": '<|channel>thought\nHm\n<channel|><|tool_call>call:f{n:1,s:<|"|>é}<|"|>}',
    "<|channel|>analysis<|channel|>commentary": "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
    f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{JSON}",
    "[THINK][TOOL_CALLS][ARGS]": f"[THINK]Hm[/THINK][TOOL_CALLS]f[ARGS]{JSON}",
    "[TOOL_CALLS]": f'[TOOL_CALLS][{{"name": "f", "arguments": {JSON}}}]',
    "<|tool_call|>": f'<|tool_call|>[{{"name": "f", "arguments": {JSON}}}]',
    "small <|tool_call|>": f'<tool_call>[{{"arguments": {JSON}, "name": "f"}}]',
    '"parameters": dictionary': f'{{"name": "f", "parameters": {JSON}}}',
}
SPECIAL = sorted(set(re.findall(r'<\|[\w"]+\|?>|<\w+\|>|\[/?[A-Z_]+\]|</?tool_call>', "".join(ANSWERS.values()))))
"""Real tokenizers have one special token for each marker."""


def read(reply, tokenizer, text):
    return [piece for token in tokenizer(text).input_ids for piece in reply.feed(token)] + reply.finish()


def chat_pieces(markers, text):
    tokenizer = byte_tokenizer("{{ tools }}" + markers)
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL})
    assert dialects.calls_tools(Template(tokenizer))
    return read(ChatReply(Template(tokenizer), [0], tools=TOOLS), tokenizer, text)


@pytest.mark.parametrize("markers", ANSWERS)
def test_each_family_s_call_is_understood(markers):
    pieces = chat_pieces(markers, ANSWERS[markers])
    assert [(piece.tool, json.loads(piece.text)) for piece in pieces if piece.tool] == [("f", json.loads(JSON))]
    assert (joined(pieces, "reasoning"), joined(pieces, "content")) == ("Hm" if "Hm" in ANSWERS[markers] else "", "")


@pytest.mark.parametrize("markers", ANSWERS)
def test_an_ordinary_answer_is_left_as_it_is(markers):
    text = '  A < b, {"name": 1} and <think> are text.\n\n'
    opening = "<|channel|>final<|message|>" if "analysis" in markers else ""
    assert joined(chat_pieces(markers, opening + text), "content") == text


@pytest.mark.parametrize("call", ['{"name": "f", "argu', "nonsense</tool_call>", "[1]</tool_call>"])
def test_a_broken_call_is_passed_on_as_text(call):
    pieces = chat_pieces("<tool_call>", f"So <tool_call>{call}")
    assert call.removesuffix("</tool_call>") in joined(pieces, "content") and not any(piece.tool for piece in pieces)


def test_text_ends_at_its_first_stop_string():
    chance, tokenizer = random.Random(0), byte_tokenizer()
    for _ in range(200):
        text, stop = ("".join(chance.choices("aé水", k=length)) for length in (12, 3))
        assert joined(read(Reply(tokenizer, [stop]), tokenizer, text), "content") == text.partition(stop)[0]


def test_a_special_token_is_hidden_and_can_be_a_stop_string():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|fim_pad|>", "<|file_sep|>"]})
    assert joined(read(Reply(tokenizer, ["<|file_sep|>"]), tokenizer, "a<|fim_pad|>b<|file_sep|>c"), "content") == "ab"
