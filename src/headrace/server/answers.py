"""A job's pieces as OpenAI's objects, whole or as server-sent events."""

import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from headrace.generation.replies import Piece, joined
from headrace.server.errors import ApiError
from headrace.server.jobs import TextJob


class Completion:
    PREFIX, OBJECT, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: TextJob, model_name: str) -> None:
        self._job = job
        self._head = {"id": f"{self.PREFIX}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model_name}

    async def whole(self, events: AsyncIterator[Piece | None]) -> dict[str, Any]:
        body = self._body([piece async for piece in events if piece])
        return self._object(self.OBJECT, body, self._job.finish_reason) | {"usage": self._usage()}

    async def stream(self, events: AsyncIterator[Piece | None], with_usage: bool) -> AsyncIterator[str]:
        if opening := self._opening():
            yield _event(self._object(self.CHUNK, opening))
        try:
            async for piece in events:
                # A comment keeps clients and proxies from giving up during a long prompt.
                yield _event(self._object(self.CHUNK, self._delta(piece))) if piece else ": waiting\n\n"
        except ApiError as error:
            yield _event(error.body())
            return
        yield _event(self._object(self.CHUNK, self._delta(None), self._job.finish_reason))
        if with_usage:
            yield _event(self._head | {"object": self.CHUNK, "choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _object(self, kind: str, body: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, **body, "logprobs": None, "finish_reason": finish_reason}
        return self._head | {"object": kind, "choices": [choice]}

    def _usage(self) -> dict[str, Any]:
        job = self._job
        return {
            "prompt_tokens": len(job.prompt.tokens),
            "completion_tokens": job.written,
            "total_tokens": len(job.tokens),
            "prompt_tokens_details": {"cached_tokens": job.cached},
        }

    def _opening(self) -> dict[str, Any] | None:
        return None

    def _body(self, pieces: list[Piece]) -> dict[str, Any]:
        return {"text": joined(pieces, "content")}

    def _delta(self, piece: Piece | None) -> dict[str, Any]:
        return {"text": piece.text if piece else ""}


class ChatCompletion(Completion):
    PREFIX, OBJECT, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _calls = 0

    def _opening(self) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": ""}}

    def _body(self, pieces: list[Piece]) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": joined(pieces, "content")}
        if reasoning := joined(pieces, "reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [_call(piece) for piece in pieces if piece.kind == "tool_call"]:
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message}

    def _delta(self, piece: Piece | None) -> dict[str, Any]:
        if piece is None:
            return {"delta": {}}
        if piece.kind == "tool_call":
            self._calls += 1
            return {"delta": {"tool_calls": [{"index": self._calls - 1} | _call(piece)]}}
        return {"delta": {"content" if piece.kind == "content" else "reasoning_content": piece.text}}


def _call(piece: Piece) -> dict[str, Any]:
    identifier = secrets.token_hex(5)[:9]  # Mistral's templates take back only nine letters and digits.
    return {"id": identifier, "type": "function", "function": {"name": piece.tool, "arguments": piece.text}}


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
