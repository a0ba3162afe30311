"""Answers in a terminal: the progress of a long prompt, reasoning apart from the answer, and the turns of a chat."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from headrace.cli import messages, terminal
from headrace.cli.meter import Meter
from headrace.cli.ranks import Alone
from headrace.generation.memory import Memory
from headrace.generation.prompts import ContextFullError
from headrace.generation.text import Conversation, Opening
from headrace.generation.writer import Writer, before_each_layer

CUT_OFF = "cut off at the length limit, which --max-new-tokens sets."
LONG_PROMPT, LONG_WAIT = 2000, 3.0
"""Progress is shown from so many tokens, or after so many seconds."""


class Chat:
    def __init__(
        self,
        model: Any,
        processor: Any,
        max_new_tokens: int | None,
        opening: Opening,
        settings: dict[str, Any],
        memory: Memory,
        meter: Meter,
        remembers: bool,
    ) -> None:
        self._model, self._max_new_tokens, self._meter = model, max_new_tokens, meter
        self._writer = Writer(model, memory, remembers)
        self._conversation = Conversation(model, processor, max_new_tokens, opening, settings, self._writer)
        self._has_begun = self._is_thinking = False

    def converse(self, team: Alone) -> None:
        turns = messages.read()
        can_interrupt = sys.stdin.isatty() and not team.options  # The other ranks would not know.
        while (message := team.agree(lambda: next(turns, None))) is not None and message.lower() != messages.BYE:
            if message.lower() == messages.CLEAR:
                self._conversation.clear()
                terminal.note("The chat starts anew.")
                continue
            try:
                with self._stoppable() if can_interrupt else nullcontext():
                    self.answer(message)
            except ContextFullError as error:
                terminal.note(f"{error} Type /clear to start anew.")

    @contextmanager
    def _stoppable(self) -> Iterator[None]:
        def stop() -> None:
            """Between two tokens, the cache is kept. Whoever presses again will not wait for that."""
            if self._conversation.interrupted or not self._has_begun:
                raise KeyboardInterrupt
            self._conversation.interrupted = True

        try:
            with terminal.on_signal(signal.SIGINT, stop):
                yield
        except KeyboardInterrupt:
            terminal.note("")

    def answer(self, message: str) -> None:
        self._has_begun = self._is_thinking = False
        with self._meter.working(), ExitStack() as reading:
            reading.enter_context(self._progress())

            def count(tokens: int) -> None:
                reading.close()
                self._has_begun = True
                self._meter.add(tokens)

            finished = self._conversation.answer(message, self._say, count, self._think)
        self._say("\n")
        if not finished and self._conversation.is_full:
            terminal.note("The answer was cut off, as the model's context is full.")
        elif not finished and self._max_new_tokens is None:
            terminal.note(f"The answer was {CUT_OFF}")

    def _think(self, text: str) -> None:
        terminal.aside(text if self._is_thinking else f"Thinking: {text}")
        self._is_thinking = True

    def _say(self, text: str) -> None:
        if self._is_thinking:
            terminal.note("\n")
            self._is_thinking = False
        terminal.out(text)

    @contextmanager
    def _progress(self) -> Iterator[None]:
        started = time.monotonic()

        def report(share_of_pass: float) -> None:
            if chunk := self._writer.reading:
                start, end, total = (position - self._writer.cached for position in chunk)
                if total >= LONG_PROMPT or (total > 32 and time.monotonic() > started + LONG_WAIT):
                    show(f"Reading {total:,} tokens", (start + share_of_pass * (end - start)) / total)

        with terminal.progress() as show, before_each_layer(self._model, report):
            yield
