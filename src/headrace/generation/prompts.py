"""From messages to tokens, through the model's own chat template, and how long an answer may then be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from jinja2 import Environment, TemplateError
from transformers import ProcessorMixin

from headrace.errors import OptionError

DEFAULT_MAX_NEW_TOKENS = 2048  # Where the model sets no limit: transformers' own 20 would cut off any answer.
CHARACTERS_PER_TOKEN = 20  # At most. Prose has about four.
THINKING_SWITCHES = ("enable_thinking", "thinking")

Message = dict[str, Any]
"""As chat templates take it. Its content is text, or a list of parts such as {"type": "image", "image": picture}."""


class ContextFullError(OptionError):
    """There is no room for an answer, in the model's context or in memory."""


@dataclass
class Prompt:
    tokens: list[int]
    media: dict[str, Any] = field(default_factory=dict)
    """The model's other inputs, if there are images or sound."""

    def __post_init__(self) -> None:
        if not self.tokens:
            raise OptionError("The prompt is empty. Give the model some text to continue.")


class Template:
    """A model's tokenizer or processor, and what its chat template can express."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor if isinstance(processor, ProcessorMixin) else None
        self.tokenizer = processor.tokenizer if self._processor else processor
        self._owner = processor if processor.chat_template else self.tokenizer
        templates = self._owner.chat_template or ""
        self.source: str = "\n".join(templates.values()) if isinstance(templates, dict) else templates

    @cached_property
    def variables(self) -> set[str]:
        """The names in the template's code, attributes apart."""
        words = [word for word in Environment().lex(self.source) if word[1] != "whitespace"]
        return {text for before, (_, kind, text) in pairwise(words) if kind == "name" and before[2] != "."}

    def takes(self, kind: str) -> bool:
        """`kind` is "image" or "audio"."""
        part = "image_processor" if kind == "image" else "feature_extractor"
        return self._owner is self._processor and hasattr(self._processor, part)

    def thinking(self, wanted: bool) -> dict[str, Any]:
        """The template's variables that turn reasoning on or off. There are none if it has no such switch."""
        return {name: wanted for name in THINKING_SWITCHES if name in self.variables}

    def plain(self, text: str) -> Prompt:
        return Prompt(self.tokenizer(text, verbose=False)["input_ids"])

    def chat(self, messages: Sequence[Message], **variables: Any) -> Prompt:
        kinds = {part["type"] for message in messages for part in _parts(message)} - {"text"}
        for kind in kinds:
            if not self.takes(kind):
                raise OptionError(f"This model takes no {kind}. Leave it out, or use a model that does.")
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, **variables}
        try:
            if self._owner is self.tokenizer:
                as_text = [message | {"content": _text(message)} for message in messages]
                quiet = {"verbose": False}  # It would warn of a prompt that is too long, which is refused anyway.
                return Prompt(self._owner.apply_chat_template(as_text, tokenizer_kwargs=quiet, **options)["input_ids"])
            in_parts = [
                message | {"content": _parts(message) if message["role"] != "tool" else _text(message)}
                for message in messages
            ]
            inputs = dict(self._owner.apply_chat_template(in_parts, return_tensors="pt", **options))
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise OptionError(f"The model's chat template failed: {error}") from error
        inputs.pop("attention_mask", None)
        return Prompt(inputs.pop("input_ids")[0].tolist(), inputs if kinds else {})

    def encode(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Prompt:
        """A model with no chat template continues the last message."""
        return self.chat(messages, **variables) if self.source else self.plain(_text(messages[-1]))


def _parts(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _text(message: Message) -> str:
    return "\n".join(part["text"] for part in _parts(message))


def context_length(model: Any) -> int | None:
    length = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    return length if length and length > 0 else None


def check_characters(count: int, most_tokens: int | None) -> None:
    """Refuses text that is far too long before it is tokenized, which takes hundreds of bytes for each character."""
    if most_tokens and count > CHARACTERS_PER_TOKEN * most_tokens:
        raise ContextFullError(f"The prompt has {count:,} characters, and there is room for {most_tokens:,} tokens.")


def end_tokens(model: Any) -> list[int]:
    ends = model.generation_config.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def length_limit(
    model: Any, prompt_length: int, asked: int | None, what: str = "prompt", default: int = DEFAULT_MAX_NEW_TOKENS
) -> int:
    """The most new tokens: what the user or the model asks for, as far as the context has room."""
    generation = model.generation_config
    used = 1 if model.config.is_encoder_decoder else prompt_length
    by_total_length = max((generation.max_length or 0) - used, 0)
    limit = asked or generation.max_new_tokens or by_total_length or default
    if not (context := context_length(model)):
        return limit
    if prompt_length >= context:
        raise ContextFullError(f"The {what} has {prompt_length:,} tokens, and the model's context holds {context:,}.")
    return min(limit, context - used)
