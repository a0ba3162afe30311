"""Continuous batching: which requests are in the next pass, and with how many tokens."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from headrace.generation.memory import Memory, MemoryFullError
from headrace.integrations.transformers import dense_products
from headrace.integrations.transformers.drafting.contexts import MOST_GUESSES
from headrace.integrations.transformers.drafting.speculation import Speculation, draft_of
from headrace.server.jobs import Abandoned, Job, TextJob
from headrace.server.ragged import SCORE_BYTES, History, HistoryContext, Ragged, Span

MOST_RUNNING = 64
BESIDE_ANSWERS = 512
"""The most tokens of prompts in a pass that others wait for, so that their answers keep flowing."""
EXACT_TOKENS = 128
"""A pass of one request with up to so many tokens is computed just as `generate` would."""


class Batch:
    """`serving` is entered around each pass, with the jobs that it is for."""

    def __init__(
        self,
        model: Any,
        ragged: Ragged,
        memory: Memory,
        serving: Callable[[Sequence[Job]], AbstractContextManager[None]],
    ) -> None:
        self._ragged, self._memory, self._serving = ragged, memory, serving
        self._model, self._draft = model, draft_of(model)
        self._speculations: dict[TextJob, Speculation] = {}
        self._uses_kernels = dense_products.are_slow(model)
        self._most_in_pass = max((memory.pass_bytes - SCORE_BYTES) // memory.costs.per_token, 2 * MOST_RUNNING)
        self.most_tokens = min(memory.limit // ragged.token_bytes, memory.costs.stable_length)
        """Of one request, answer included."""
        self.waiting: deque[TextJob] = deque()
        self.running: dict[TextJob, History] = {}
        """From the oldest."""

    def step(self) -> bool:
        """Runs one pass, unless there is nothing that it could do."""
        self._retire()
        self._grow()
        spans = self._choose()
        if spans:
            self._run(spans)
            self._retire()
        return bool(spans)

    def _retire(self) -> None:
        for job in [job for job in self.running if job.is_over]:
            self._memory.release(job, keep=self.running.pop(job))
        self.waiting = deque(job for job in self.waiting if not job.is_over)
        self._speculations = {job: own for job, own in self._speculations.items() if job in self.running}

    def _needed(self, job: TextJob) -> int:
        """The room in its history for its next pass."""
        return min(len(job.tokens) + (MOST_GUESSES if self._draft else 0), len(job.prompt.tokens) + job.limit)

    def _capacity(self, job: TextJob) -> int:
        length = self._needed(job)
        return min(length + max(length // 16, 32), len(job.prompt.tokens) + job.limit)

    def _grow(self) -> None:
        """When the cache is full, the newest request steps back. It goes on later, from what is left of its prefix."""
        for job in list(self.running):
            while job in self.running and self._needed(job) > self.running[job].capacity:
                try:
                    self._memory.claim(job, self._capacity(job) * self._ragged.token_bytes)
                    self.running[job].resize(self._capacity(job))
                except MemoryFullError:
                    newest, history = self.running.popitem()
                    self._memory.release(newest, keep=history)
                    self.waiting.appendleft(newest)
                except RuntimeError as error:  # Something else has taken the memory.
                    self._drop(job, error)

    def _choose(self) -> dict[TextJob, Span]:
        def left(job: TextJob) -> int:
            return len(job.tokens) - len(self.running[job].tokens)

        answers = sum(left(job) == 1 for job in self.running)
        room = min(self._most_in_pass, answers + BESIDE_ANSWERS) if answers else self._most_in_pass
        for job in list(self.waiting):
            if len(self.running) == MOST_RUNNING:
                break
            if not self._would_repeat(job):
                if not self._admit(job):
                    break
                self.waiting.remove(job)
        spans = {}
        for job in sorted(self.running, key=left):  # A short prompt need not wait for a long one.
            if count := min(left(job), room):
                history = self.running[job]
                start, room = len(history.tokens), room - count
                spans[job] = Span(history, start, job.tokens[start : start + count])
        return spans

    def _admit(self, job: TextJob) -> bool:
        """False if it has to wait for memory."""
        capacity = self._capacity(job)
        try:
            nbytes, others = capacity * self._ragged.token_bytes, self.running.values()
            history = self._memory.resume(job, nbytes, job.tokens, History, others) or History()
            history.resize(capacity)
        except (MemoryFullError, RuntimeError) as error:
            self._memory.release(job)
            if self._memory.is_claimed:
                return False
            job.end(error)
            return True
        self.running[job], job.cached = history, job.cached if job.written else len(history.tokens)
        return True

    def _would_repeat(self, job: TextJob) -> bool:
        """Whether a running request is about to compute a long stretch that this one could then take from it."""
        for other, history in self.running.items():
            end = len(history.tokens) + BESIDE_ANSWERS // 2
            if end < min(len(job.tokens), len(other.tokens)) and job.tokens[:end] == other.tokens[:end]:
                return True
        return False

    def _run(self, spans: dict[TextJob, Span]) -> None:
        count = sum(len(span.tokens) for span in spans.values())
        uses_kernels = self._uses_kernels and (len(spans) > 1 or count > EXACT_TOKENS)
        try:
            self._memory.expect(count * self._memory.costs.per_token + min(SCORE_BYTES, self._memory.pass_bytes))
            if self._speculate(spans):
                return
            with self._serving(list(spans)), dense_products.ByKernels() if uses_kernels else nullcontext():
                logits = self._ragged.run(list(spans.values()))
        except Abandoned:
            return
        except Exception as error:
            if len(spans) == 1:
                self._drop(next(iter(spans)), error)
                return
        else:
            for job, row in zip(spans, logits, strict=True):
                self._advance(job, row)
            return
        for job, span in spans.items():  # Only the request that is at fault is to fail.
            self._run({job: span})

    def _speculate(self, spans: dict[TextJob, Span]) -> bool:
        """Runs the pass with a draft, if it is for the only request and gets to the end of its prompt."""
        job, span = next(iter(spans.items()))
        if self._draft is None or len(self.running) > 1 or span.start + len(span.tokens) < len(job.tokens):
            return False
        if job not in self._speculations:
            choosing, repeatable = job.sampling.for_draft(), job.sampling.is_seeded
            self._speculations[job] = Speculation(self._model, self._draft, choosing, repeatable=repeatable)

        def choose(logits: torch.Tensor) -> bool:
            job.accept(job.sampling.choose(logits, job.tokens, len(job.prompt.tokens)))
            return job.is_over

        context, room = HistoryContext(self._ragged, span.history), job.limit - job.written - 1
        with self._serving([job]):
            self._speculations[job].advance(job.tokens, context, room, choose)
        return True

    def _advance(self, job: TextJob, logits: torch.Tensor) -> None:
        if len(self.running[job].tokens) == len(job.tokens) and not job.is_over:
            try:
                job.accept(job.sampling.choose(logits, job.tokens, len(job.prompt.tokens)))
            except Exception as error:
                self._drop(job, error)

    def _drop(self, job: TextJob, error: Exception) -> None:
        del self.running[job]
        self._memory.release(job)
        job.end(error)
