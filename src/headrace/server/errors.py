"""Refusals and failures, in the form that OpenAI's clients read."""

import logging
import traceback
from typing import Any

from starlette.responses import JSONResponse

from headrace.errors import HeadraceError, OptionError
from headrace.generation.memory import MemoryFullError
from headrace.generation.prompts import ContextFullError

log = logging.getLogger("headrace.server")


class ApiError(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, MemoryFullError):
            return cls(503, str(error))
        if isinstance(error, OptionError):
            return cls(400, str(error), code="context_length_exceeded" if isinstance(error, ContextFullError) else None)
        # A library's message could quote the prompt, so only the client gets to see it.
        cause = f": {error}" if isinstance(error, HeadraceError) else ""
        frames = "".join(traceback.format_tb(error.__traceback__))
        log.error("A request failed.\n%s%s%s", frames, type(error).__name__, cause)
        return cls(500, f"{type(error).__name__}: {error}")

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        message = str(self).encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return JSONResponse(self.body(), self.status, headers)
