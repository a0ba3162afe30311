"""Text from a transformers model: one answer, or a chat that keeps its cache."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from headrace.errors import OptionError
from headrace.generation.memory import Memory
from headrace.generation.prompts import (
    Message,
    Prompt,
    Template,
    check_characters,
    context_length,
    end_tokens,
    length_limit,
)
from headrace.generation.replies import Piece, joined, reply_to
from headrace.generation.writer import Listener, Writer
from headrace.integrations.transformers.drafting.generate import REPEATABLE
from headrace.integrations.transformers.drafting.speculation import draft_of


def check_writes_text(model: Any, inputs: Sequence[str] = ("input_ids",)) -> None:
    name = type(model).__name__
    if not hasattr(model, "can_generate") or not model.can_generate():
        raise OptionError(f"{name} cannot generate text. Use it from Python, through headrace.from_pretrained.")
    if model.main_input_name not in inputs:
        raise OptionError(f"{name} takes {model.main_input_name}, not text. Use it through headrace.from_pretrained.")


def seed(model: Any, number: int | None) -> None:
    """Comes after the adapters, since adding one draws random numbers."""
    if number is not None:
        torch.manual_seed(number)
        if draft_of(model):
            model.generation_config.update(**REPEATABLE)


def configure(model: Any, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Puts settings into the model's generation config. Returns those that only `generate` itself can take."""
    # transformers refuses a penalty of 2, and takes one of 2.0.
    reals = {name: float(value) for name, value in settings.items() if name.endswith("penalty") and type(value) is int}
    # The kind of cache in a config is passed over, so one that is asked for goes with each call.
    with_calls = {name: settings[name] for name in settings.keys() & {"cache_implementation"}}
    try:
        return model.generation_config.update(**{**settings, **reals}) | with_calls
    except (ValueError, TypeError) as error:
        raise OptionError(str(error)) from error


@dataclass
class Opening:
    """What a conversation starts with."""

    system: str | None = None
    think: bool | None = None
    media: list[dict[str, Any]] = field(default_factory=list)
    """Parts that go before the first message."""

    def check(self, template: Template) -> None:
        if not template.source and (self.system is not None or self.media):
            raise OptionError("This model has no chat template, so it takes no --system, --image or --audio.")
        if self.think is not None and not template.thinking(self.think):
            raise OptionError("This model's chat template has no switch for thinking. Leave --think/--no-think out.")

    def extend(self, earlier: Sequence[Message], text: str) -> list[Message]:
        if earlier:
            return [*earlier, {"role": "user", "content": text}]
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        content = [*self.media, {"type": "text", "text": text}] if self.media else text
        return [*system, {"role": "user", "content": content}]

    def encode(self, template: Template, messages: Sequence[Message]) -> Prompt:
        return template.encode(messages, {} if self.think is None else template.thinking(self.think))


class Conversation(Listener):
    """Answers messages as the model's generation config says. A chat model remembers the earlier turns."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_new_tokens: int | None = None,
        opening: Opening | None = None,
        settings: Mapping[str, Any] | None = None,
        writer: Writer | None = None,
    ) -> None:
        self._model, self._template, self._max_new_tokens = model, Template(tokenizer), max_new_tokens
        self._opening, self._settings = opening or Opening(), settings or {}
        self._writer = writer or Writer(model, Memory(model))
        self._messages: list[Message] = []
        self._tokens: list[int] = []
        self._pieces: list[Piece] = []
        self.is_full = False
        """Whether the context was what limited the last answer."""
        self.interrupted = False
        """Set this to end the answer at its next token."""

    def clear(self) -> None:
        self._messages = []

    def answer(
        self,
        message: str,
        on_text: Callable[[str], None],
        on_tokens: Callable[[int], None],
        on_reasoning: Callable[[str], None] = lambda text: None,
    ) -> bool:
        """Reports the answer as it grows. Returns whether the model ended it, and not a length limit.

        An answer that fails is remembered as far as it went. If it never began, the message is forgotten.
        """
        check_characters(len(message), context_length(self._model))
        template, messages = self._template, self._opening.extend(self._messages, message)
        prompt = self._opening.encode(template, messages)
        what = "chat" if self._messages else "prompt"
        limit = length_limit(self._model, len(prompt.tokens), self._max_new_tokens, what)
        self._reply = reply_to(template, prompt.tokens)
        self.is_full = len(prompt.tokens) + limit == context_length(self._model)
        self._outlets, self._count = {"content": on_text, "reasoning": on_reasoning}, on_tokens
        self._tokens, self._pieces, self.interrupted = [], [], False
        try:
            self._writer.write(prompt, limit, self._settings, self)
            self._show(self._reply.finish())
        finally:
            if self._tokens:
                self._messages = [*messages, {"role": "assistant", "content": joined(self._pieces, "content")}]
        return len(self._tokens) < limit or self._tokens[-1] in end_tokens(self._model)

    def on_tokens(self, tokens: list[int]) -> bool:
        self._count(len(tokens))
        self._tokens += tokens
        for token in tokens:
            self._show(self._reply.feed(token))
        return self.interrupted

    def _show(self, pieces: list[Piece]) -> None:
        self._pieces += pieces
        for piece in pieces:
            self._outlets.get(piece.kind, self._outlets["content"])(piece.text)
