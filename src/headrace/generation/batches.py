"""Answers many prompts at once, so that each pass over the weights serves them all."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from headrace.errors import OptionError
from headrace.generation.memory import Memory, MemoryFullError
from headrace.generation.prompts import Template, check_characters, context_length, end_tokens, length_limit
from headrace.generation.text import Opening
from headrace.generation.writer import AHEAD, generate

MOST_PROMPT_TOKENS = 16384
"""In one batch, padding included."""


@dataclass
class Request:
    line: int
    prompt: str
    tokens: list[int]
    limit: int
    answer: list[int] = field(default_factory=list)
    finished: bool = False
    """Whether the model ended the answer, and not the limit."""

    @property
    def room(self) -> int:
        return 0 if self.finished else self.limit - len(self.answer)


def requests(
    model: Any, template: Template, opening: Opening, prompts: Mapping[int, str], max_new_tokens: int | None
) -> Iterator[Request]:
    """`prompts` are by line number."""
    for line, prompt in prompts.items():
        try:
            check_characters(len(prompt), context_length(model))
            tokens = opening.encode(template, opening.extend([], prompt)).tokens
            yield Request(line, prompt, tokens, length_limit(model, len(tokens), max_new_tokens))
        except OptionError as error:
            raise OptionError(f"--prompts, line {line}: {error}") from None


def in_batches(waiting: list[Request], size: int) -> Iterator[list[Request]]:
    batch: list[Request] = []
    for request in waiting:
        padded = (len(batch) + 1) * max(len(member.tokens) for member in (*batch, request))
        if batch and (len(batch) == size or padded > MOST_PROMPT_TOKENS):
            yield batch
            batch = []
        batch.append(request)
    yield batch


def answer(model: Any, batch: list[Request], memory: Memory, settings: Mapping[str, Any]) -> None:
    """When a long prompt reaches the end of the context, the others carry on without it."""
    while unfinished := [request for request in batch if request.room]:
        width = max(len(request.tokens) + len(request.answer) for request in unfinished)
        try:
            chunking = _make_room(model, memory, len(unfinished), width)
        except MemoryFullError as error:
            raise OptionError(f"{error} A lower --batch-size also needs less.") from None
        _extend(model, unfinished, min(request.room for request in unfinished), {**chunking, **settings})


def _make_room(model: Any, memory: Memory, rows: int, width: int) -> dict[str, int]:
    costs, chunk = memory.costs, max(memory.chunk(width) // rows, 1)
    can_chunk = costs.has_only_attention and not model.config.is_encoder_decoder and width <= costs.stable_length
    chunk = min(chunk, width) if can_chunk and (model.generation_config.num_beams or 1) == 1 else width
    memory.claim(model, rows * costs.cache(width + AHEAD), rows * costs.activations(chunk, width))
    return {"prefill_chunk_size": chunk} if chunk < width else {}


def _extend(model: Any, batch: list[Request], count: int, settings: Mapping[str, Any]) -> None:
    has_encoder, ends = model.config.is_encoder_decoder, end_tokens(model)
    rows = [torch.tensor(request.tokens + request.answer) for request in batch]
    width = max(map(len, rows))

    def pad(row: torch.Tensor, value: int) -> torch.Tensor:
        gap = width - len(row)
        return torch.nn.functional.pad(row, (0, gap) if has_encoder else (gap, 0), value=value)

    sequences = generate(
        model,
        # A repetition penalty sees padding despite the mask, so a row is padded with a token that it has anyway.
        input_ids=torch.stack([pad(row, int(row[0])) for row in rows]).to(model.device),
        attention_mask=torch.stack([pad(torch.ones_like(row), 0) for row in rows]).to(model.device),
        max_new_tokens=count,
        max_length=None,
        num_return_sequences=1,
        return_dict_in_generate=False,
        pad_token_id=next(iter(ends), None),
        **settings,
    )
    for request, new in zip(batch, sequences[:, 1 if has_encoder else width :].tolist(), strict=True):
        end = next((at + 1 for at, token in enumerate(new) if token in ends), None)
        request.answer += new[:end]
        request.finished = end is not None or len(new) < count
