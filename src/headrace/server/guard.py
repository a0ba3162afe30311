"""What every request passes before it is parsed: who may ask, how much, and whether the client is still there."""

import asyncio
import hmac
from contextlib import AsyncExitStack, suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace.server.addresses import is_loopback
from headrace.server.errors import ApiError

MOST_BODY_BYTES = 32_000_000
MOST_HELD_BYTES = 256_000_000
"""In the bodies of all open requests."""
MOST_REQUESTS = 256
"""Running and waiting."""
BODY_SECONDS = 60


class Guard:
    """Gives the application `state.body`, and `state.cleanup`, which unwinds however the request ends."""

    def __init__(self, app: ASGIApp, api_key: str | None, on_loopback: bool) -> None:
        self._app, self._api_key, self._on_loopback = app, api_key, on_loopback
        self._requests = self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with AsyncExitStack() as cleanup:
            try:
                headers = Headers(scope=scope)
                self._check_site(headers)
                if scope["path"] != "/health":
                    self._check_key(headers)
                body = await self._read(headers, receive, cleanup) if scope["method"] == "POST" else b""
            except ApiError as error:
                await error.response()(scope, receive, send)
                return
            scope["state"] = {"body": body, "cleanup": cleanup}
            await self._while_connected(scope, receive, send)

    def _check_site(self, headers: Headers) -> None:
        host, name = headers.get("host", ""), None
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname
        if self._on_loopback and not is_loopback(name or ""):
            raise ApiError(403, "This server answers only to localhost and to loopback addresses. Use one in the URL.")
        # Browsers send this with whatever a page posts, and no page is ours.
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise ApiError(403, "Web pages may not use this server. Call it from a program.")

    def _check_key(self, headers: Headers) -> None:
        if self._api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                message = "The API key is wrong or missing. Send it as 'Authorization: Bearer KEY'."
                raise ApiError(401, message, code="invalid_api_key")

    async def _read(self, headers: Headers, receive: Receive, cleanup: AsyncExitStack) -> bytearray:
        body, more = bytearray(), True
        self._requests += 1
        cleanup.callback(self._let_go, body)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                while True:
                    if max(len(body), int(headers.get("content-length", 0))) > MOST_BODY_BYTES:
                        raise ApiError(413, f"A request may have {MOST_BODY_BYTES:,} bytes. Send less.")
                    if self._requests > MOST_REQUESTS or (body and self._held > MOST_HELD_BYTES):
                        raise ApiError(429, "The queue is full. Try again soon.", code="queue_full")
                    if not more:
                        return body
                    if (message := await receive())["type"] == "http.disconnect":
                        raise ApiError(400, "The request was cut off.")
                    body += message["body"]
                    self._held += len(message["body"])
                    more = message["more_body"]
        except TimeoutError:
            raise ApiError(408, f"The request did not arrive within {BODY_SECONDS} seconds.") from None

    def _let_go(self, body: bytearray) -> None:
        self._requests -= 1
        self._held -= len(body)

    async def _while_connected(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def client_left() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with asyncio.TaskGroup() as tasks:
            work = tasks.create_task(self._app(scope, asyncio.Queue().get, send))  # type: ignore[arg-type, var-annotated]
            watch = tasks.create_task(client_left())
            work.add_done_callback(lambda _: watch.cancel())
            watch.add_done_callback(lambda _: work.cancel())
