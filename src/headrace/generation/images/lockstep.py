"""Takes several calls of a pipeline through its components together, so that each component is loaded once.

A pipeline's call cannot be stopped and resumed, so each runs on a thread, with a copy of the pipeline whose models
are stand-ins. Only one thread runs at a time. It gives way to the next before its first use of each model, so all
encode, then all denoise, then all decode. Nothing is batched, and so each result has the bits of a call on its own.
"""

import copy
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import diffusers
import torch
from torch import nn

Result = TypeVar("Result")

LONG_TURN = 60.0
"""In seconds. Work that took this long is decoded at once, so that an interrupt cannot lose it."""


def run_all(pipeline: Any, calls: Sequence[Callable[[Any], Result]]) -> Iterator[Result]:
    """The results, as they are finished. A call that fails lets the others finish before its error is raised."""
    if len(calls) == 1 or _has_step_cache(pipeline):
        yield from (call(pipeline) for call in calls)
        return
    waiting = deque(_Job(pipeline, call, f"{number}/{len(calls)}") for number, call in enumerate(calls, 1))
    errors = []
    try:
        while waiting:
            if not waiting[0].advance():
                waiting.rotate(-1)
            elif (job := waiting.popleft()).error:
                errors.append(job.error)
            else:
                yield job.result
    finally:
        for job in waiting:
            job.cancel()
    if errors:
        raise errors[0]


class _Cancelled(BaseException):
    """Not an Exception, which a pipeline might catch."""


class _Job(Generic[Result]):
    result: Result

    def __init__(self, pipeline: Any, call: Callable[[Any], Result], label: str) -> None:
        self.error: BaseException | None = None
        self._shared, self._as_found = pipeline, _settings_of_models(pipeline)
        self._used: set[tuple[str, str]] = set()
        self._go, self._stopped = threading.Semaphore(0), threading.Semaphore(0)
        self._finished = self._cancelled = False
        self._resumed_at = 0.0
        arguments = call, self._own_copy(label)
        self._thread = threading.Thread(target=self._run, args=arguments, name="headrace-draw", daemon=True)
        self._thread.start()

    def _own_copy(self, label: str) -> Any:
        own = copy.copy(self._shared)
        for name, part in self._shared.components.items():
            if isinstance(part, nn.Module):
                vars(own)[name] = _StandIn(part, partial(self._before_use, name))
            elif isinstance(part, diffusers.SchedulerMixin | diffusers.BaseGuidance):  # They count the steps.
                vars(own)[name] = copy.deepcopy(part)
        # All the bars are open at once. Each shows from its first step, on the same line.
        bar = {"desc": label, "position": 0, "delay": 0.01, "leave": False}
        vars(own)["_progress_bar_config"] = bar | vars(own).get("_progress_bar_config", {})
        return own

    def advance(self) -> bool:
        """Lets it run until it gives way. True if it has finished."""
        self._resumed_at = time.monotonic()
        self._go.release()
        self._stopped.acquire()
        if self._finished:
            self._thread.join()
        return self._finished

    def cancel(self) -> None:
        """It ends before its next use of a model."""
        self._cancelled = True
        self._go.release()
        self._thread.join()

    def _run(self, call: Callable[[Any], Result], pipeline: Any) -> None:
        self._go.acquire()
        try:
            if not self._cancelled:
                self.result = call(pipeline)
        except BaseException as error:
            self.error = error
        self._finished = True
        self._stopped.release()

    def _before_use(self, model: str, method: str) -> None:
        is_first = (model, method) not in self._used
        self._used.add((model, method))
        decodes_at_once = method == "decode" and time.monotonic() - self._resumed_at > LONG_TURN
        if (
            is_first
            and not decodes_at_once
            and not self._cancelled
            and _settings_of_models(self._shared) == self._as_found
        ):
            device = self._shared.device
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                self._stopped.release()
                self._go.acquire()
        if self._cancelled:
            raise _Cancelled


class _StandIn:
    """Is the model in every way, but tells when it is about to be used."""

    def __init__(self, model: nn.Module, before_use: Callable[[str], None]) -> None:
        vars(self).update(_model=model, _before_use=before_use)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self._model)  # For isinstance.

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._model, name)
        return partial(self._use, name) if name in ("encode", "decode", "generate") else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._use("__call__", *args, **kwargs)

    def _use(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        self._before_use(method)
        return getattr(self._model, method)(*args, **kwargs)


def _models(pipeline: Any) -> list[nn.Module]:
    return [part for part in pipeline.components.values() if isinstance(part, nn.Module)]


def _has_step_cache(pipeline: Any) -> bool:
    """A cache keeps one call's state in the model."""
    registries = (vars(module).get("_diffusers_hook") for model in _models(pipeline) for module in model.modules())
    return any(registry.hooks for registry in registries if registry)


def _settings_of_models(pipeline: Any) -> list[Any]:
    """What pipelines change for a part of a call, and then put back. A call does not give way in between.

    SDXL casts its VAE, PAG swaps attention processors, and a LoRA's scale is multiplied into its layers.
    """
    found: list[Any] = [getattr(model, "dtype", None) for model in _models(pipeline)]
    for model in _models(pipeline):
        found += [(vars(part).get("processor"), copy.copy(vars(part).get("scaling"))) for part in model.modules()]
    return found
