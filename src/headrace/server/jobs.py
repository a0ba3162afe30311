"""A request's work, as it passes between the thread that talks to clients and the one that runs the model."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

from headrace.generation.prompts import Prompt
from headrace.generation.replies import Piece, Reply
from headrace.server.errors import ApiError
from headrace.server.sampling import Sampling

QUIET_SECONDS = 10
_END = object()


class Abandoned(Exception):
    """Ends a pass that nobody waits for any more."""


class Job:
    def __init__(self) -> None:
        self.is_cancelled = self._has_ended = False
        self._deliver: Callable[[Any], object] = lambda event: None

    @property
    def is_over(self) -> bool:
        return self._has_ended or self.is_cancelled

    def listen(self) -> AsyncIterator[Any]:
        """What the model's thread sends from now on, and None whenever it has been quiet for a while."""
        loop, events = asyncio.get_running_loop(), asyncio.Queue[Any]()
        self._deliver = lambda event: loop.call_soon_threadsafe(events.put_nowait, event)
        return _until_end(events)

    def cancel(self) -> None:
        """Its client has gone."""
        self.is_cancelled = not self._has_ended

    def send(self, event: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._deliver(event)

    def end(self, error: BaseException | None = None) -> None:
        if not self.is_over:
            self._has_ended = True
            # Without the traceback, whose frames hold a pass's tensors.
            self.send(_END if error is None else ApiError.of(error).with_traceback(None))


async def _until_end(events: asyncio.Queue[Any]) -> AsyncIterator[Any]:
    while True:
        try:
            async with asyncio.timeout(QUIET_SECONDS):
                event = await events.get()
        except TimeoutError:
            event = None
        if event is _END:
            return
        if isinstance(event, ApiError):
            raise event
        yield event


class TextJob(Job):
    """Sends the pieces of its reply."""

    def __init__(
        self, prompt: Prompt, limit: int, sampling: Sampling, reply: Reply, ends: list[int], one_call: bool = False
    ) -> None:
        super().__init__()
        self.prompt, self.limit, self.sampling = prompt, limit, sampling
        self._reply, self._ends, self._one_call = reply, ends, one_call
        self.tokens = list(prompt.tokens)
        """With the answer so far."""
        self.cached = 0
        """How many of the prompt's had been computed before."""
        self.finish_reason = "stop"
        self._has_called = False

    @property
    def written(self) -> int:
        return len(self.tokens) - len(self.prompt.tokens)

    def accept(self, token: int) -> None:
        """Takes the next token, and ends the job if that is the last."""
        self.tokens.append(token)
        if token not in self._ends:
            self._pass_on(self._reply.feed(token))
        has_ended = token in self._ends or self._reply.stopped or (self._one_call and self._has_called)
        if has_ended or self.written == self.limit:
            self.finish("stop" if has_ended else "length")

    def finish(self, reason: str) -> None:
        if not self.is_over:
            self._pass_on(self._reply.finish())
            self.finish_reason = "tool_calls" if self._has_called and reason == "stop" else reason
            self.end()

    def _pass_on(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if not (self._one_call and self._has_called):
                self._has_called |= piece.kind == "tool_call"
                self.send(piece)
