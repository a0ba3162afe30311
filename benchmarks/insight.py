"""How quick and how right `plan` is, and what looking costs: `python -m benchmarks.insight`."""

import argparse
import os
import subprocess
import sys
import time
import timeit
import tracemalloc
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from statistics import median

import torch

import headrace
from benchmarks import models, report, steps
from benchmarks.__main__ import DEFAULT_DIRECTORY
from benchmarks.checks import timed
from headrace.backends import backend_for
from headrace.transfer.journal import Journal

Row = tuple[str, str, bool]
"""The target, what was measured, and whether that meets it."""


def forecast(directory: Path, small: bool) -> Iterator[Row]:
    folder, options = models.random_llama(directory, 68, small).folder, {"ram": "100MB" if small else "8GB"}
    headrace.plan(models.smollm(small=True).folder, device="cpu")  # Imports all that a llama needs.
    began = time.perf_counter()
    plan = headrace.plan(folder, device="cpu", **options)
    taken = time.perf_counter() - began
    yield "`plan` answers within 2 s", f"{taken:.2f} s", taken <= 2

    model = headrace.from_pretrained(folder, device="cpu", **options)
    step, handle, passes = steps.decode(model, "cpu"), headrace.handle(model), 5
    step()
    before = handle.stats().bytes_read
    taken = median(timed(step)[0] for _ in range(passes))
    read = (handle.stats().bytes_read - before) / passes
    error = plan.disk_bytes_per_pass / read - 1
    yield "Its bytes are within 5%", f"{error:+.1%} of {read / 1e9:.2f} GB", abs(error) <= 0.05
    error = plan.transfer_seconds_per_pass / taken - 1
    yield "Its time is within 15%", f"{error:+.1%} of {taken:.2f} s", abs(error) <= 0.15


def overhead(small: bool) -> Iterator[Row]:
    model = headrace.from_pretrained(models.smollm(small).folder, device="cpu", ram="150MB" if small else "1GB")
    step, handle = steps.decode(model, "cpu"), headrace.handle(model)

    def time_pass(traced: bool) -> float:
        with handle.trace() if traced else nullcontext():
            return timed(step)[0]

    # Neighbours are compared, each first in turn, so that drift cancels.
    pairs = [{traced: time_pass(traced) for traced in (at % 2 == 0, at % 2 == 1)} for at in range(4 if small else 30)]
    cost = median(pair[True] / pair[False] for pair in pairs) - 1
    yield "Tracing costs under 2%", f"{cost:+.1%}", cost < 0.02

    journal, backend, stats = Journal(), backend_for(torch.device("cpu"), False), handle.stats()
    call = min(timeit.repeat(lambda: journal.leave(journal.enter("block", backend), backend), number=10_000)) / 10_000
    calls = sum(each.calls for each in stats.blocks.values()) / stats.passes
    share = call * calls / median(pair[False] for pair in pairs)
    yield "Without a trace, nothing measurable", f"{call * 1e6:.1f} µs a block, {share:.3%} of a pass", share < 0.001


def growth(passes: int = 2000) -> Iterator[Row]:
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    headrace.offload(model, device="cpu", ram="min")
    tracemalloc.start()
    held = []
    for _ in range(2):
        with torch.no_grad():
            for _ in range(passes):
                model(torch.zeros(1, 256))
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    each = (held[1] - held[0]) / passes
    yield "Statistics stay bounded", f"{each:+.1f} bytes a pass", each < 16


def start_up() -> Iterator[Row]:
    command = [sys.executable, "-m", "headrace", "--help"]
    taken = median(timed(lambda: subprocess.run(command, check=True, capture_output=True))[0] for _ in range(7))
    yield "`headrace --help` answers in 0.3 s", f"{taken:.2f} s", taken <= 0.3

    folder = str(models.smollm(small=True).folder)
    jobs = [["run", folder, "Hello"], ["serve", folder, "--port=0"], ["plan", folder], ["doctor"], ["exec", __file__]]
    for arguments in jobs if sys.platform != "win32" else ():  # Windows has no os.openpty.
        taken = median(_until_sign_of_life(arguments) for _ in range(7))
        yield f"`headrace {arguments[0]}` shows a sign of life in 0.3 s", f"{taken:.2f} s", taken <= 0.3


def _until_sign_of_life(arguments: list[str]) -> float:
    """The seconds until the command first writes to its terminal. It is ended then."""
    screen, terminal = os.openpty()
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, "-m", "headrace", *arguments], stderr=terminal) as process:
        os.close(terminal)
        shown = os.read(screen, 1000)
        taken = time.perf_counter() - began
        process.kill()
    os.close(screen)
    if b" ..." not in shown:
        raise RuntimeError(f"headrace {arguments[0]} printed {shown!r}")
    return taken


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.insight", description="Measure plan, stats and trace.")
    parser.add_argument("--dir", type=Path, default=DEFAULT_DIRECTORY, help="where the random llama goes")
    parser.add_argument("--small", action="store_true", help="small models, to check that the benchmark runs")
    args = parser.parse_args()
    args.dir.mkdir(parents=True, exist_ok=True)
    rows = [*start_up(), *forecast(args.dir, args.small), *overhead(args.small), *growth()]
    print(report.table([{"Target": a, "Measured": b, "Met": "yes" if met else "NO"} for a, b, met in rows]))


if __name__ == "__main__":
    main()
