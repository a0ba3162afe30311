"""From a request for text to its job. This can take a while, so it is done beside the event loop."""

import json
from contextlib import suppress
from typing import Any

from headrace.errors import OptionError
from headrace.generation import dialects
from headrace.generation.prompts import Prompt, Template, check_characters, end_tokens
from headrace.generation.replies import ChatReply, Reply
from headrace.server import input_images
from headrace.server.errors import ApiError
from headrace.server.jobs import TextJob
from headrace.server.sampling import Sampling, check_tokens
from headrace.server.scheduler import TextScheduler
from headrace.server.schema import ChatBody, CompletionBody, Message, TextBody


def image_urls(body: ChatBody) -> list[str]:
    return [part.image_url.url for message in body.messages for part in message.content if part.type == "image_url"]


class Requests:
    def __init__(self, model: Any, processor: Any, scheduler: TextScheduler) -> None:
        self._model, self._template, self._scheduler = model, Template(processor), scheduler

    def completion(self, body: CompletionBody) -> TextJob:
        given: Any = body.prompt
        if given and isinstance(given, list) and not isinstance(given[0], int):
            if len(given) > 1:
                raise ApiError(400, "Send each prompt in a request of its own. They will share passes.", "prompt")
            given = given[0]
        if isinstance(given, str):
            check_characters(len(given), self._scheduler.most_tokens)
        prompt = self._template.plain(given) if isinstance(given, str) else Prompt(given)
        check_tokens(prompt.tokens, self._model, "The prompt")
        after = [] if self._model.config.is_encoder_decoder else prompt.tokens
        return self._job(body, prompt, body.max_tokens, Reply(self._template.tokenizer, _stops(body), after))

    def chat(self, body: ChatBody) -> TextJob:
        template = self._template
        if not template.source:
            raise ApiError(400, "This model has no chat template. Use /v1/completions.", "messages")
        tools = [tool.model_dump() for tool in body.tools] if body.tools and body.tool_choice != "none" else None
        if tools and not dialects.calls_tools(template):
            raise ApiError(400, "This model's chat template has no tools, or none in a form that is known.", "tools")
        if (urls := image_urls(body)) and not template.takes("image"):
            raise ApiError(400, "This model takes no images.", "messages")
        check_characters(sum(map(_characters, body.messages)) + len(json.dumps(tools)), self._scheduler.most_tokens)
        images = input_images.decode(urls) if urls else []
        messages = [self._message(message, images) for message in body.messages]
        prompt = template.chat(messages, **({"tools": tools} if tools else {}), **self._thinking(body))
        if not prompt.media:
            check_tokens(prompt.tokens, self._model, "The prompt")
        reply = ChatReply(template, prompt.tokens, _stops(body), tools)
        return self._job(
            body, prompt, body.max_completion_tokens or body.max_tokens, reply, not body.parallel_tool_calls
        )

    def _job(self, body: TextBody, prompt: Prompt, asked: int | None, reply: Reply, one_call: bool = False) -> TextJob:
        limit = self._scheduler.limit(len(prompt.tokens), asked, bool(prompt.media))
        return TextJob(prompt, limit, Sampling(body, self._model), reply, end_tokens(self._model), one_call)

    def _message(self, message: Message, images: list[Any]) -> dict[str, Any]:
        """Only text and decoded images reach the template: a processor would fetch an address or open a path."""
        if message.role != "user" and any(part.type != "text" for part in message.content):
            raise OptionError("Only a user's message can have images.")
        parts = [
            {"type": "text", "text": part.text} if part.type == "text" else {"type": "image", "image": images.pop(0)}
            for part in message.content
        ]
        result = message.model_dump(include={"name", "tool_call_id", "reasoning_content"}, exclude_none=True)
        if message.reasoning_content and message.tool_calls and not any(part.text for part in message.content):
            result["thinking"] = message.reasoning_content  # As gpt-oss calls it, which takes it only in this case.
        if message.tool_calls:
            result["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.function.name, "arguments": _arguments(call.function.arguments)},
                }
                for call in message.tool_calls
            ]
        return {"role": "system" if message.role == "developer" else message.role, "content": parts} | result

    def _thinking(self, body: ChatBody) -> dict[str, Any]:
        effort, template = body.reasoning_effort, self._template
        wanted = next(iter(body.chat_template_kwargs.values()), None if effort is None else effort != "none")
        if wanted is None:
            return {}
        variables = template.thinking(wanted)
        if effort and wanted and "reasoning_effort" in template.variables:
            variables["reasoning_effort"] = "low" if effort == "minimal" else effort
        if not variables and (wanted or dialects.reasons(template)):
            param = "reasoning_effort" if effort else "chat_template_kwargs"
            raise ApiError(
                400, f"This model's chat template has no such switch for reasoning. Leave {param} out.", param
            )
        return variables


def _stops(body: TextBody) -> list[str]:
    return [stop for stop in body.stop if stop]


def _characters(message: Message) -> int:
    return len(message.model_dump_json(exclude={"content"}, exclude_defaults=True)) + sum(
        len(part.text) for part in message.content
    )


def _arguments(text: str) -> Any:
    """OpenAI's API has them as JSON, and chat templates as a dict."""
    with suppress(ValueError, RecursionError):
        return json.loads(text or "{}")
    return text
