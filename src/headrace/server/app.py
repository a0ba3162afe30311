"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException

from headrace.server import answers
from headrace.server.drawing import DrawingJob
from headrace.server.errors import ApiError
from headrace.server.jobs import Job
from headrace.server.requests import Requests, image_urls
from headrace.server.scheduler import Scheduler, TextScheduler
from headrace.server.schema import Body, ChatBody, CompletionBody, ImageBody, TextBody

Parsed = TypeVar("Parsed", bound=Body)

WITH_DECODED_IMAGES = 2
"""So many requests at once. The others wait as they came, which is much smaller."""


class Routes:
    def __init__(self, name: str, model: Any, processor: Any, scheduler: Scheduler) -> None:
        self._name, self._model, self._scheduler = name, model, scheduler
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "headrace"}
        self._preparing = ThreadPoolExecutor(1, "headrace-prepare")  # One, as a tokenizer is not safe for several.
        self._decoded = asyncio.Semaphore(WITH_DECODED_IMAGES)
        self.app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers={HTTPException: self._unknown})
        self._add("GET", "/health", self._health)
        self._add("GET", "/v1/models", self._models)
        self._add("GET", "/v1/models/{name:path}", self._one_model)
        if isinstance(scheduler, TextScheduler):
            self._requests = Requests(model, processor, scheduler)
            self._card["max_model_len"] = scheduler.most_tokens
            self._add("POST", "/v1/chat/completions", self._chat)
            self._add("POST", "/v1/completions", self._complete)
        else:
            self._add("POST", "/v1/images/generations", self._draw)

    def _add(self, method: str, path: str, handler: Callable[[Request], Any]) -> None:
        async def endpoint(request: Request) -> Response:
            try:
                result = await handler(request)
                return result if isinstance(result, Response) else JSONResponse(result)
            except Exception as error:
                return ApiError.of(error).response()

        self.app.add_api_route(path, endpoint, methods=[method])

    async def _unknown(self, request: Request, error: Any) -> Response:
        routes = ", ".join(f"{min(route.methods)} {route.path_format}" for route in self.app.routes)  # type: ignore[attr-defined]
        return ApiError(error.status_code, f"{error.detail}. With this model there are: {routes}.").response()

    async def _health(self, request: Request) -> Any:
        return {"status": "ok", **self._scheduler.load()}

    async def _models(self, request: Request) -> Any:
        return {"object": "list", "data": [self._card]}

    async def _one_model(self, request: Request) -> Any:
        self._check_name(request.path_params["name"])
        return self._card

    async def _complete(self, request: Request) -> Any:
        body = await self._parse(CompletionBody, request)
        return await self._answer(request, body, self._requests.completion, answers.Completion)

    async def _chat(self, request: Request) -> Any:
        body = await self._parse(ChatBody, request)
        if image_urls(body):
            await request.state.cleanup.enter_async_context(self._decoded)
        return await self._answer(request, body, self._requests.chat, answers.ChatCompletion)

    async def _draw(self, request: Request) -> Any:
        events = self._start(request, DrawingJob(self._model, await self._parse(ImageBody, request)))
        return {"data": [picture async for picture in events if picture], "created": int(time.time())}

    async def _parse(self, kind: type[Parsed], request: Request) -> Parsed:
        body = await self._beside(kind.parse, request.state.body)
        self._check_name(body.model)
        return body

    def _check_name(self, name: str) -> None:
        if name.strip().lower() not in ("", self._name.lower(), PurePath(self._name).name.lower()):
            raise ApiError(404, f"This server has one model, {self._name!r}. Ask for that.", "model", "model_not_found")

    async def _beside(self, function: Callable[[Any], Any], argument: Any) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._preparing, function, argument)

    async def _answer(self, request: Request, body: TextBody, prepare: Any, kind: type[answers.Completion]) -> Any:
        job = await self._beside(prepare, body)
        answer, events = kind(job, self._name), self._start(request, job)
        if not body.stream:
            return await answer.whole(events)
        chunks = answer.stream(events, body.stream_options.include_usage)
        return StreamingResponse(chunks, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})

    def _start(self, request: Request, job: Job) -> AsyncIterator[Any]:
        events = job.listen()
        request.state.cleanup.callback(job.cancel)
        self._scheduler.submit(job)
        return events
