"""How families of models mark reasoning and tool calls, as response templates for transformers' parser.

A tokenizer that has a response template of its own needs none of these. For the others, the markers in the chat
template tell the family, so fine-tunes and GGUF files are recognised too.
"""

import re
from typing import Any

from headrace.generation.prompts import Template

_START = "\0"
"""The parser wants to be told where in the prompt the answer begins. It is given only what follows."""

_NAMED = {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}
_NAME = r"(?P<name>[\w.-]+)"


def _json(opening: str, closing: str | None = None, **more: Any) -> dict[str, Any]:
    ends = {"close_pattern": closing} if closing else {}
    return {"open_pattern": opening, "content": "json", "repeats": True, **ends, **more}


def _tags(opening: str, closing: str, tag: str) -> dict[str, Any]:
    return _json(opening, closing, content="xml-inline", content_args={"tag_pattern": tag}, **_NAMED)


_TOOL_CALLS = {
    # gpt-oss
    "<|channel|>commentary": _json(rf"to=functions\.{_NAME}(?:[ <].*?)??<\|message\|>", r"<\|call\|>", **_NAMED),
    # Qwen3.5, Qwen3-Coder, Nemotron, Seed-OSS
    "<parameter=": _tags(
        rf"\s*(?:<tool_call>|<seed:tool_call>)\s*<function={_NAME}>",
        r"</function>\s*(?:</tool_call>|</seed:tool_call>)",
        r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>",
    ),
    # GLM
    "<arg_key>": _tags(
        rf"\s*<tool_call>{_NAME}",
        "</tool_call>",
        r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
    # Gemma 4
    "<|tool_call>": _json(
        rf"<\|tool_call>call:{_NAME}",
        r"<tool_call\|>",
        content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        **_NAMED,
    ),
    # MiniMax, whose calls are not JSON although they have the next marker
    "<invoke ": None,
    # Qwen2.5, Qwen3, Hermes, SmolLM3, Granite 4
    "<tool_call>": _json(r"\s*<tool_call>", "</tool_call>"),
    # Granite 3, whose small models leave the bars out
    "<|tool_call|>": _json(r"\s*(?:<\|tool_call\|>|<tool_call>)"),
    # Mistral, newer and older
    "[ARGS]": _json(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]", r"(?=\[TOOL_CALLS\])", **_NAMED),
    "[TOOL_CALLS]": _json(r"\[TOOL_CALLS\]"),
    # Llama 3
    '"parameters": dictionary': _json(
        rf'^\s*\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"{_NAME}",\s*"parameters":', r"\}\s*\Z", **_NAMED
    ),
}
"""By marker. The first that a chat template has is the one. A special token reaches the parser only if a pattern
spells it out whole.
"""

_REASONING = {"<|channel>thought": "<channel|>", "[THINK]": "[/THINK]", "<seed:think>": "</seed:think>"}
"""Besides <think>."""

_CHANNELS = {
    "reasoning_content": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    "content": {
        "open_pattern": r"<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w+)?<\|message\|>",
        "close": ["<|end|>", "<|return|>"],
    },
}


def _own(template: Template) -> dict[str, Any] | None:
    return getattr(template.tokenizer, "response_template", None)


def _tool_calls(template: Template) -> dict[str, Any] | None:
    return next((calls for marker, calls in _TOOL_CALLS.items() if marker in template.source), None)


def calls_tools(template: Template) -> bool:
    own = _own(template)
    return "tools" in template.variables and bool(own["fields"].get("tool_calls") if own else _tool_calls(template))


def reasons(template: Template) -> bool:
    return any(marker in template.source for marker in ("<think>", "<|channel|>analysis", *_REASONING))


def response_template(template: Template, prompt: list[int], has_tools: bool) -> tuple[dict[str, Any], str]:
    """Also the text that comes before the answer: a chat template may have opened the reasoning already."""
    if own := _own(template):
        return own, template.tokenizer.decode(prompt, clean_up_tokenization_spaces=False)
    fields: dict[str, Any] = {"tool_calls": _tool_calls(template)} if has_tools else {}
    begun = ""
    if "<|channel|>analysis" in template.source:
        fields |= _CHANNELS
    else:
        pairs = (pair for pair in _REASONING.items() if pair[0] in template.source)
        opening, closing = next(pairs, ("<think>", "</think>"))
        reasoning = {"open_pattern": rf"^\s*{re.escape(opening)}", "close_pattern": rf"\s*{re.escape(closing)}"}
        fields |= {"reasoning_content": reasoning, "content": {}}
        if template.tokenizer.decode(prompt[-32:], clean_up_tokenization_spaces=False).rstrip().endswith(opening):
            begun = opening
    return {"start_anchor": _START, "fields": fields}, _START + begun
