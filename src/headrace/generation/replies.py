"""From a model's tokens, as they come, to its answer, its reasoning and its tool calls."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from transformers.utils.chat_parsing import ResponseParser

from headrace.generation.dialects import response_template
from headrace.generation.prompts import Template


class Piece(NamedTuple):
    kind: Literal["content", "reasoning", "tool_call"]
    text: str
    """For a tool call, its arguments as JSON."""
    tool: str = ""


class Reply:
    """An answer that is all text. It ends before the first of the `stops`.

    `after` are the tokens that it continues, without which some tokenizers drop its first space.
    """

    def __init__(self, tokenizer: Any, stops: Sequence[str] = (), after: Sequence[int] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        added = getattr(tokenizer, "added_tokens_decoder", {})
        special = {number: token.content for number, token in added.items() if token.special}
        self._hidden = {number: text for number, text in special.items() if not any(text in stop for stop in stops)}
        self._shown, self._pending = [token for token in after if token not in self._hidden][-4:], list[int]()
        self._held = ""
        self.stopped = False

    def feed(self, token: int) -> list[Piece]:
        if token not in self._hidden:
            self._pending.append(token)
        text = self._new_text()
        if not text or text.endswith("\ufffd"):  # The rest of that character is still to come.
            return []
        self._shown, self._pending = self._pending, []
        return list(self._until_stop(self._split(text, is_last=False)))

    def finish(self) -> list[Piece]:
        pieces = list(self._until_stop(self._split(self._new_text(), is_last=True)))
        return pieces + ([Piece("content", self._held)] if self._held else [])

    def _new_text(self) -> str:
        """A token's text depends on the one before. Cleaning up spaces would change text that has been shown."""
        before, now = (
            self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            for tokens in (self._shown, self._shown + self._pending)
        )
        return now[len(before) :]

    def _split(self, text: str, is_last: bool) -> Iterator[Piece]:
        yield Piece("content", text)

    def _until_stop(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            if self.stopped:
                return
            text = self._release(piece.text) if piece.kind == "content" else piece.text
            if text:
                yield piece._replace(text=text)

    def _release(self, text: str) -> str:
        """Holds back what may turn out to be the start of a stop string."""
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        at = next(starts, len(text))
        self._held = text[at:]
        return text[:at]


class ChatReply(Reply):
    """An answer with its reasoning and its tool calls set apart."""

    def __init__(
        self, template: Template, prompt: list[int], stops: Sequence[str] = (), tools: list[Any] | None = None
    ) -> None:
        super().__init__(template.tokenizer, stops)
        spec, prefix = response_template(template, prompt, bool(tools))
        self._parser: Any = ResponseParser(spec, prefix=prefix, tools=tools)
        markers = json.dumps(spec, ensure_ascii=False).replace("\\", "")
        self._hidden = {number: text for number, text in self._hidden.items() if text not in markers}
        self._call = ""
        """The text of the tool call under way."""
        self._trims = False
        """Whether whitespace is still the gap after a marker."""

    def _split(self, text: str, is_last: bool) -> Iterator[Piece]:
        if self._parser is None:
            yield Piece("content", text)
            return
        try:
            yield from self._pieces(self._parser.feed(text))
            text = ""
            if is_last:
                yield from self._pieces(self._parser.finalize()[1])
        except (ValueError, LookupError, TypeError):  # A call that is malformed or cut off is passed on as text.
            self._parser = None
            yield Piece("content", self._call + text)

    def _pieces(self, events: list[dict[str, Any]]) -> Iterator[Piece]:
        for event in events:
            field, is_text = event["field"], event["type"] == "region_chunk"
            if field == "tool_calls" and is_text:
                self._call += event["text"]
            elif field == "tool_calls" and event["type"] == "region_close":
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                yield from [_tool_call(call) for call in calls]
                self._call, self._trims = "", True
            elif is_text:
                text = event["text"].lstrip() if self._trims else event["text"]
                self._trims &= not text
                yield Piece("content" if field == "content" else "reasoning", text)
            elif field != "content":
                self._trims = True


def reply_to(template: Template, prompt: list[int]) -> Reply:
    return ChatReply(template, prompt) if template.source else Reply(template.tokenizer)


def joined(pieces: Iterable[Piece], kind: str) -> str:
    return "".join(piece.text for piece in pieces if piece.kind == kind)


def _tool_call(call: Any) -> Piece:
    function = call["function"] if "function" in call else call  # noqa: SIM401  It need not be a dict.
    name, arguments = function["name"], function.get("arguments", function.get("parameters", {}))
    if not isinstance(name, str):
        raise TypeError("A tool's name is text.")
    return Piece("tool_call", arguments if isinstance(arguments, str) else json.dumps(arguments), name)
