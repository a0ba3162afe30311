"""The one thread that runs the model. Jobs that cannot share a pass take turns, with the batch's passes in between."""

import bisect
import queue
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import LogitsProcessorList

from headrace.generation.memory import Memory
from headrace.generation.prompts import DEFAULT_MAX_NEW_TOKENS, ContextFullError, context_length, length_limit
from headrace.generation.writer import AHEAD, Listener, Writer, before_each_layer
from headrace.integrations.transformers.drafting.generate import REPEATABLE
from headrace.integrations.transformers.drafting.speculation import draft_of
from headrace.planning.sizes import format_size
from headrace.server import sampling
from headrace.server.batch import Batch
from headrace.server.errors import ApiError
from headrace.server.jobs import Abandoned, Job, TextJob
from headrace.server.ragged import Ragged

_STOPPING = "The server is shutting down."


class Scheduler:
    """For jobs that have a `run` method, one after another."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._turns: deque[Any] = deque()
        self._served: Sequence[Job] = ()
        self._lock, self._is_stopping = threading.Lock(), False

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._is_stopping:
                raise ApiError(503, _STOPPING)
            self._inbox.put(job)

    def stop(self) -> None:
        """From any thread, or from a signal's handler."""
        self._is_stopping = True
        self._inbox.put(None)

    def describe(self) -> str:
        return "Requests take turns."

    def load(self) -> dict[str, int]:
        return {"running": len(self._served), "waiting": len(self._turns) + self._inbox.qsize()}

    def run(self) -> None:
        try:
            is_busy = False
            while not self._is_stopping:
                self._receive(wait=not is_busy)
                is_busy = self._take_turn() or self._step()
        finally:
            with self._lock:
                self._is_stopping = True
            self._receive(wait=False)
            for job in self._unfinished():
                job.end(ApiError(503, _STOPPING))

    def _receive(self, wait: bool) -> None:
        # With a limit, as a signal does not end a wait on Windows.
        try:
            while True:
                if job := self._inbox.get(block=wait, timeout=1):
                    self._enqueue(job)
                wait = False
        except queue.Empty:
            self._turns = deque(job for job in self._turns if not job.is_over)

    def _take_turn(self) -> bool:
        if not self._turns or self._is_stopping:
            return False
        job = self._turns.popleft()
        try:
            with self._serving([job]):
                self._run_alone(job)
            job.end()
        except Exception as error:
            job.end(ApiError(503, _STOPPING) if isinstance(error, Abandoned) else error)
        return True

    @contextmanager
    def _serving(self, jobs: Sequence[Job]) -> Iterator[None]:
        outer, self._served = self._served, jobs
        try:
            yield
        finally:
            self._served = outer

    def _check_wanted(self, *_: Any) -> None:
        if self._is_stopping or all(job.is_cancelled for job in self._served):
            raise Abandoned

    def _enqueue(self, job: Any) -> None:
        self._turns.append(job)

    def _run_alone(self, job: Any) -> None:
        job.run(self._check_wanted)

    def _step(self) -> bool:
        return False

    def _unfinished(self) -> list[Job]:
        return list(self._turns)


class TextScheduler(Scheduler, Listener):
    def __init__(self, model: Any, memory: Memory) -> None:
        super().__init__()
        self._model, self._memory, self._writer = model, memory, Writer(model, memory)
        ragged = Ragged.of(model, memory.costs) if sampling.is_plain(model.generation_config) else None
        self.batch = ragged and Batch(model, ragged, memory, self._serving)
        lengths = range(1, (context_length(model) or 1 << 20) + 1)
        self._most_alone = bisect.bisect(lengths, memory.limit, key=lambda length: memory.costs.cache(length + AHEAD))
        self._most_batched = min(self.batch.most_tokens, len(lengths)) if self.batch else 0
        self.most_tokens = max(self._most_alone, self._most_batched)
        """Of one request, answer included: the model's context, or as much as the cache holds."""

    def limit(self, prompt_length: int, asked: int | None, has_media: bool) -> int:
        """How long the answer may be."""
        limit = length_limit(self._model, prompt_length, asked, default=self.most_tokens)
        used = 0 if self._model.config.is_encoder_decoder else prompt_length
        needed = used + (asked or min(limit, DEFAULT_MAX_NEW_TOKENS))
        most = (
            self._most_alone if has_media else self._most_batched if needed <= self._most_batched else self.most_tokens
        )
        if max(prompt_length + 1, asked or 0) > most:
            what = f"The prompt has {prompt_length:,} tokens" if prompt_length >= most else f"max_tokens is {asked:,}"
            raise ContextFullError(f"{what}, and a request may have {most:,} tokens in all.")
        return min(limit, most - used)

    def describe(self) -> str:
        sharing = "Requests share each pass." if self.batch else super().describe()
        return (
            f"{sharing} Each may have {self.most_tokens:,} tokens, and the KV cache {format_size(self._memory.limit)}."
        )

    def load(self) -> dict[str, int]:
        running, waiting = (len(self.batch.running), len(self.batch.waiting)) if self.batch else (0, 0)
        alone = super().load()
        return {"running": max(running, alone["running"]), "waiting": waiting + alone["waiting"]}

    def run(self) -> None:
        with before_each_layer(self._model, self._check_wanted):
            super().run()

    def _enqueue(self, job: TextJob) -> None:
        if self.batch and not job.prompt.media and len(job.tokens) + job.limit <= self._most_batched:
            self.batch.waiting.append(job)
        else:
            super()._enqueue(job)

    def _step(self) -> bool:
        return bool(self.batch and not self._is_stopping and self.batch.step())

    def _unfinished(self) -> list[Job]:
        return [*super()._unfinished(), *([*self.batch.running, *self.batch.waiting] if self.batch else ())]

    def _run_alone(self, job: TextJob) -> None:
        torch.manual_seed(job.sampling.seed)
        settings = dict(job.sampling.settings)
        if penalties := job.sampling.penalties(1 if self._model.config.is_encoder_decoder else len(job.tokens)):
            settings["logits_processor"] = LogitsProcessorList(penalties)
        if job.sampling.is_seeded and draft_of(self._model):
            settings |= REPEATABLE
        self._writer.write(job.prompt, job.limit, settings, self)
        job.finish("stop")

    def on_tokens(self, tokens: list[int]) -> bool:
        job: Any = self._served[0]
        job.cached = self._writer.cached
        for token in tokens:
            if not job.is_over:
                job.accept(token)
        self._receive(wait=False)
        self._step()
        if self._is_stopping:
            raise Abandoned
        return job.is_over

    def wait_for_memory(self) -> bool:
        return self._step()
