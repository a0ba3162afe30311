"""Answers many prompts at once, so that each pass over the weights serves them all."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from headrace.errors import OptionError
from headrace.generation.text import encode, length_limit

MOST_PROMPT_TOKENS = 16384
"""In one batch, padding included. Activations grow with it, and no budget covers those."""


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


def requests(model: Any, tokenizer: Any, prompts: Mapping[int, str], max_new_tokens: int | None) -> Iterator[Request]:
    """`prompts` are by line number."""
    for line, prompt in prompts.items():
        try:
            tokens = encode(tokenizer, prompt)
            yield Request(line, prompt, tokens, length_limit(model, len(tokens), max_new_tokens))
        except OptionError as error:
            raise OptionError(f"--prompts, line {line}: {error}") from None


def in_batches(waiting: list[Request], size: int) -> Iterator[list[Request]]:
    batch: list[Request] = []
    for request in waiting:
        padded = (len(batch) + 1) * max(len(each.tokens) for each in (*batch, request))
        if batch and (len(batch) == size or padded > MOST_PROMPT_TOKENS):
            yield batch
            batch = []
        batch.append(request)
    yield batch


def answer(model: Any, batch: list[Request]) -> None:
    """When a long prompt reaches the end of the context, the others carry on without it."""
    while unfinished := [request for request in batch if request.room]:
        _extend(model, unfinished, min(request.room for request in unfinished))


def _extend(model: Any, batch: list[Request], count: int) -> None:
    has_encoder, config = model.config.is_encoder_decoder, model.generation_config
    ends = [] if config.eos_token_id is None else torch.tensor(config.eos_token_id).flatten().tolist()
    rows = [torch.tensor(request.tokens + request.answer) for request in batch]
    width = max(map(len, rows))

    def pad(row: torch.Tensor, value: int) -> torch.Tensor:
        gap = width - len(row)
        return torch.nn.functional.pad(row, (0, gap) if has_encoder else (gap, 0), value=value)

    sequences = model.generate(
        # A repetition penalty sees padding despite the mask, so a row is padded with a token that it has anyway.
        input_ids=torch.stack([pad(row, int(row[0])) for row in rows]).to(model.device),
        attention_mask=torch.stack([pad(torch.ones_like(row), 0) for row in rows]).to(model.device),
        max_new_tokens=count,
        max_length=None,
        num_return_sequences=1,
        return_dict_in_generate=False,
        pad_token_id=next(iter(ends), None),
    )
    for request, new in zip(batch, sequences[:, 1 if has_encoder else width :].tolist(), strict=True):
        end = next((at + 1 for at, token in enumerate(new) if token in ends), None)
        request.answer += new[:end]
        request.finished = end is not None or len(new) < count
