"""A contender's own process: it loads the model once, and times passes when asked."""

import hashlib
import multiprocessing
import os
import pkgutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import gpu, machine
from benchmarks.results import Sample
from benchmarks.spec import Case, Contender, Step, Workload


class Worker:
    """The harness's end. Loading begins at once, in the background."""

    def __init__(self, workload: Workload, contender: Contender, directory: Path) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="offload-", dir=directory)
        self._pool = ProcessPoolExecutor(1, _context(workload))
        self._pid = self._pool.submit(os.getpid)
        self._loaded = self._pool.submit(_load, workload, contender, Path(self._scratch.name))

    @property
    def pid(self) -> int:
        return self._pid.result()

    def wait(self) -> None:
        self._loaded.result()

    def warm_up(self) -> None:
        self._pool.submit(_warm_up).result()

    def run(self, case: Case) -> Sample:
        return self._pool.submit(_run, case).result()

    def close(self) -> None:
        self._pool.shutdown()
        self._scratch.cleanup()


def _context(workload: Workload) -> multiprocessing.context.BaseContext:
    """A rehearsal would be mostly imports, so its contenders are forks of one process that has done them."""
    if workload.device == "cpu" or not gpu.is_simulated():
        return multiprocessing.get_context("spawn")
    library = (
        "diffusers.models.transformers" if workload.model.library == "diffusers" else "transformers.modeling_utils"
    )
    multiprocessing.set_forkserver_preload([__name__, "headrace.api", library])
    return multiprocessing.get_context("forkserver")


class _Loaded:
    def __init__(self, workload: Workload, contender: Contender, scratch: Path) -> None:
        workload = replace(workload, model=contender.model or workload.model)
        self.workload, self.contender, self.scratch = workload, contender, scratch
        workload.model.import_class()
        for name in contender.imports:
            pkgutil.resolve_name(name)
        machine.start_driver(workload.device)
        self.imports_ram = machine.peak_ram()
        self.model = contender.load(workload, scratch)
        self.steps: dict[str, Step] = {}
        self.positions: dict[str, int] = {}
        self.off_the_clock = 0.0

    def warm_up(self) -> None:
        for case in self.workload.cases:
            self.steps[case.name] = case.prepare(self.model, self.workload.device)
            self.positions[case.name] = case.settling
            if case.long:
                continue
            # A peer with no cache that learns is spared the settling.
            for position in range(0 if self.contender.reads_ahead else case.settling, case.settling + 1):
                self.step(case, position)
        machine.clock(self.workload.device)

    def step(self, case: Case, position: int) -> torch.Tensor:
        return self.steps[case.name](position) if case.settling else self.steps[case.name]()

    def run(self, case: Case) -> Sample:
        device, reads_ahead = self.workload.device, self.contender.reads_ahead
        untimed = self.positions[case.name] + 1
        self.positions[case.name] = untimed + case.passes
        if reads_ahead:
            # A pause is a free head start. This pass uses it up, and the timed ones follow without another.
            self.drop_cache()
            if not case.long:
                self.step(case, untimed)
        seconds, outputs, nbytes = [], [], 0
        several_passes = case.tokens > 1 and not reads_ahead
        with self.model.register_forward_pre_hook(self.between_passes) if several_passes else nullcontext():
            for position in range(untimed + 1, untimed + 1 + case.passes):
                if not reads_ahead:
                    self.drop_cache()
                start, before, self.off_the_clock = machine.clock(device), machine.bytes_read(), 0.0
                outputs.append((position if case.settling else 0, self.step(case, position)))
                seconds.append((machine.clock(device) - start - self.off_the_clock) / case.tokens)
                nbytes += (machine.bytes_read() - before) // case.tokens
        peak_ram = machine.peak_ram() - self.imports_ram
        peak_vram = 0 if device == "cpu" else gpu.api().max_memory_allocated()
        digests = frozenset(f"{position}:{_digest(output)}" for position, output in outputs)
        last_output = None if self.workload.exact else outputs[-1][1].cpu().float().numpy()
        return Sample(tuple(seconds), nbytes, peak_ram, peak_vram, digests, last_output)

    def between_passes(self, *_: object) -> None:
        start = time.perf_counter()
        self.drop_cache()
        self.off_the_clock += time.perf_counter() - start

    def drop_cache(self) -> None:
        if self.workload.ram is not None:
            machine.drop_cache([*self.workload.model.files, *filter(Path.is_file, self.scratch.rglob("*"))])


def _digest(output: torch.Tensor) -> str:
    values = output.detach().cpu().float().contiguous()
    if not values.isfinite().all():
        raise ValueError("The output is not finite, so equal digests would prove nothing.")
    return hashlib.sha256(values.numpy()).hexdigest()


_loaded: _Loaded


def _load(workload: Workload, contender: Contender, scratch: Path) -> None:
    global _loaded
    sys.stdout = sys.stderr  # Only the report goes to stdout.
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    _loaded = _Loaded(workload, contender, scratch)


def _warm_up() -> None:
    _loaded.warm_up()


def _run(case: Case) -> Sample:
    return _loaded.run(case)
