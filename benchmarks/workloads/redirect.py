"""What `redirect_cuda` costs on the CPU: SmolLM2-135M, written for CUDA, against the same model ported."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

from benchmarks import models, steps, targets
from benchmarks.contenders import PLAIN
from benchmarks.spec import GB, Case, Contender, Workload

_until_exit = ExitStack()  # Each contender has a process of its own.


def _load_redirected(workload: Workload, scratch: Path) -> torch.nn.Module:
    import headrace

    model = PLAIN.load(workload, scratch)
    _until_exit.enter_context(headrace.redirect_cuda("cpu"))
    return model.cuda()


class _PassOn(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs) if kwargs else func(*args)


def _load_in_empty_mode(workload: Workload, scratch: Path) -> torch.nn.Module:
    model = PLAIN.load(workload, scratch)
    _until_exit.enter_context(_PassOn())
    return model


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    redirected = Contender(
        "headrace", _load_redirected, imports=["headrace.redirect_cuda"], note="plain, inside `redirect_cuda`."
    )
    floor = Contender("empty mode", _load_in_empty_mode, note="the least that any torch function mode costs.")
    goals = [targets.within(0.03, PLAIN.name), targets.identical()]
    yield Workload(
        "SmolLM2-135M under the redirect",
        models.smollm(small=True),
        [
            Case("A 256-token prompt", partial(steps.prompt, tokens=256), 5, goals),
            Case("A decoded token", steps.decode, 10, [targets.identical()]),
        ],
        [PLAIN, floor, redirected],
        ram=1 * GB,  # It all fits, so compute is the limit.
        rounds=7,
    )
