"""One pass for several sequences: their new tokens go through the weights as one row, and part only to attend.

Each sequence owns its keys and values, and attends through the model's own function and its own kind of mask. So
nothing is padded, a prompt can join while others decode, and memory grows and shrinks with the sequences.
"""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from headrace.generation.costs import Costs
from headrace.generation.writer import to_model
from headrace.integrations.transformers.drafting.contexts import MOST_GUESSES, cache_argument

NAME = "headrace_ragged"
SCORE_BYTES = 64_000_000
"""The queries of a long prompt attend in tiles, whose scores take at most this much."""

log = logging.getLogger("headrace.server")


@dataclass(eq=False)
class History:
    """The keys and values of one sequence, by attention layer, with room for `capacity` tokens."""

    tokens: list[int] = field(default_factory=list)
    layers: dict[int, list[Tensor]] = field(default_factory=dict)
    capacity: int = 0
    rewinds = True

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for pair in self.layers.values() for tensor in pair)

    def shortened(self, length: int, copy: bool) -> Self:
        if not copy:
            del self.tokens[length:]
            return self
        layers = {layer: [tensor[:, :, :length].clone() for tensor in pair] for layer, pair in self.layers.items()}
        return type(self)(self.tokens[:length], layers, length)

    def resize(self, capacity: int) -> None:
        if capacity != self.capacity:
            length, self.capacity = len(self.tokens), capacity
            for layer, pair in self.layers.items():
                self.layers[layer] = [self._buffer(tensor) for tensor in pair]
                self.write(layer, 0, *(tensor[:, :, :length] for tensor in pair))

    def write(self, layer: int, start: int, *new: Tensor) -> list[Tensor]:
        if layer not in self.layers:
            self.layers[layer] = [self._buffer(tensor) for tensor in new]
        for buffer, tensor in zip(self.layers[layer], new, strict=True):
            buffer[:, :, start : start + tensor.shape[2]] = tensor
        return self.layers[layer]

    def _buffer(self, like: Tensor) -> Tensor:
        return like.new_empty(1, like.shape[1], self.capacity, like.shape[3])


class Span(NamedTuple):
    """The tokens that one sequence adds in a pass, and the position of the first."""

    history: History
    start: int
    tokens: list[int]


class _NoCache(DynamicCache):
    """Stands in for the cache, to keep the model from making one. A model that asks it for the length of the past
    would take all tokens for one sequence's, so that is an error.
    """

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def get_query_offset(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        raise NotImplementedError("it takes positions from its cache")


class _Mask:
    """What the model gets for a mask: the rule of one kind of layer, to be applied to each sequence."""

    def __init__(self, **rule: Any) -> None:
        self._rule, self._made = rule, dict[tuple[int, int, int], Tensor | None]()
        self.window: int | None = rule.get("local_size")

    def between(self, implementation: str, first_key: int, first_query: int, end: int) -> Tensor | None:
        if (key := (first_key, first_query, end)) in self._made:
            return self._made[key]
        sizes = {"q_length": end - first_query, "kv_length": end - first_key, "attention_mask": None}
        mask = AttentionMaskInterface()[implementation](
            **self._rule | sizes | {"q_offset": first_query, "kv_offset": first_key}
        )
        if end - first_query == 1:  # All the masks of a long prompt together are what the tiles are there to avoid.
            self._made[key] = mask
        return mask


_running: list["Ragged"] = []
"""transformers calls attention as a plain function. All passes come from one thread."""

AttentionInterface.register(NAME, lambda *args, **kwargs: _running[-1].attend(*args, **kwargs))
AttentionMaskInterface.register(NAME, _Mask)


class Ragged:
    def __init__(self, model: Any, costs: Costs) -> None:
        self._model, self._config = model, model.config.get_text_config(decoder=True)
        self._implementation, self._per_score = self._config._attn_implementation, costs.per_score
        self._cache_name = cache_argument(model) or "past_key_values"
        self._spans: Sequence[Span] = ()
        self._attended: list[nn.Module] = []
        self.token_bytes = 0
        """Of keys and values."""

    @classmethod
    def of(cls, model: Any, costs: Costs) -> Self | None:
        """None if the model's tokens cannot share a pass in this way. It takes one short pass to be sure."""
        if model.config.is_encoder_decoder or not costs.has_only_attention:
            return None
        ragged = cls(model, costs)
        try:
            ragged._try()
        except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
            log.debug("%s cannot be batched: %r", type(model).__name__, error)
            return None
        return ragged

    def _try(self) -> None:
        """A sequence must not notice another in the middle of it. Logits cannot tell, as in a deep model rounding alone
        moves them by several percent. So the other one is all NaN, and positions are checked on the first layer's keys.
        """

        def poison(module: nn.Module, arguments: Any, embeddings: Tensor) -> Tensor:
            return embeddings.index_fill(1, torch.tensor([3], device=embeddings.device), torch.nan)

        whole, parted, other = (History(capacity=2) for _ in range(3))
        token = [self._config.vocab_size // 8]
        spans = [Span(whole, 0, 2 * token), Span(parted, 0, token), Span(other, 0, token), Span(parted, 1, token)]
        with self._model.get_input_embeddings().register_forward_hook(poison):
            is_poisoned = self.run(spans).isnan().any(-1).tolist()
        if not self._attended or len(self._attended) != len(set(self._attended)):
            raise NotImplementedError("it does not call each attention module once")
        if is_poisoned != [False, False, True, False]:
            raise NotImplementedError("its tokens mix outside attention")
        expected, got = (history.layers[0][0].float() for history in (whole, parted))
        if (got - expected).norm() > 0.01 * expected.norm():
            raise NotImplementedError("it ignores position_ids")
        self.token_bytes = whole.nbytes // whole.capacity

    @torch.no_grad()
    def run(self, spans: Sequence[Span], model: Any = None, guesses: int = 0) -> Tensor:
        """The logits after each span, and before each of the guesses that end it. If it fails, the histories are as
        they were. `model` is a draft that shares the model's config and cache.
        """
        ends = torch.tensor([len(span.tokens) for span in spans]).cumsum(0)
        tokens = torch.tensor([[token for span in spans for token in span.tokens]])
        inputs = {
            "input_ids": tokens,
            "attention_mask": torch.ones_like(tokens),
            "position_ids": torch.cat([torch.arange(len(span.tokens)) + span.start for span in spans])[None],
            "logits_to_keep": (ends[:, None] + torch.arange(-guesses - 1, 0)).flatten(),
        }
        cache = {self._cache_name: _NoCache(config=self._model.config), "use_cache": True}
        _running.append(self)
        self._spans, self._attended, self._config._attn_implementation = spans, [], NAME
        try:
            logits = (self._model if model is None else model)(**to_model(inputs, self._model), **cache).logits[0]
        finally:
            self._spans, self._config._attn_implementation = (), self._implementation
            _running.pop()
        if len(logits) != len(spans) * (guesses + 1):
            raise NotImplementedError("it ignores logits_to_keep")
        for span in spans:
            span.history.tokens += span.tokens
        return logits

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: _Mask, **options: Any
    ) -> tuple[Tensor, None]:
        self._attended.append(module)
        attention = AttentionInterface().get(self._implementation)
        attention = attention or sys.modules[type(module).__module__].eager_attention_forward
        outputs, at = [], 0
        for span in self._spans:
            new = (tensor[:, :, at : at + len(span.tokens)] for tensor in (key, value))
            keys, values = span.history.write(len(self._attended) - 1, span.start, *new)
            for start, end in self._tiles(span):
                first = max(start + 1 - (attention_mask.window or start + 1), 0)
                mask = attention_mask.between(self._implementation, first, start, end)
                queries, at = query[:, :, at : at + end - start], at + end - start
                outputs.append(
                    attention(module, queries, keys[:, :, first:end], values[:, :, first:end], mask, **options)[0]
                )
        return torch.cat(outputs, dim=1), None

    def _tiles(self, span: Span) -> Iterator[tuple[int, int]]:
        end = span.start + len(span.tokens)
        size = max(SCORE_BYTES // (end * self._per_score), 1)
        return ((start, min(start + size, end)) for start in range(span.start, end, size))


@dataclass
class HistoryContext:
    """One sequence's history, as speculative decoding sees it."""

    ragged: Ragged
    history: History
    most_guesses: int = MOST_GUESSES

    @property
    def length(self) -> int:
        return len(self.history.tokens)

    def run(self, model: Any, tokens: list[int], guesses: int = 0) -> Tensor:
        return self.ragged.run([Span(self.history, self.length, tokens)], model, guesses)

    def take_back(self, count: int) -> None:
        self.history.shortened(self.length - count, copy=False)

    @contextmanager
    def scratch(self) -> Iterator[Self]:
        length = self.length
        try:
            yield self
        finally:
            self.take_back(self.length - length)
