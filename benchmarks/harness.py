"""Runs a workload: contenders take turns round by round, and the links are measured in between."""

import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

from benchmarks import machine
from benchmarks.holder import Holder
from benchmarks.results import Run, Sample
from benchmarks.spec import GB, Contender, Workload
from benchmarks.worker import Worker

SETTLE_SECONDS = 0.2  # For the previous contender's read-ahead to finish.


def measure(workload: Workload, directory: Path) -> Run:
    run = Run(workload)
    present = []
    for contender in workload.contenders:
        if missing := contender.missing():
            run.notes.append(f"{contender.name}: skipped, for lack of {', '.join(missing)}.")
        else:
            present.append(contender)
    with _holding(run) if workload.free else nullcontext() as holder:
        if workload.in_turn:
            for contender in present * workload.rounds:
                _play(run, [contender], 1, directory, holder)
        else:
            _play(run, present, workload.rounds, directory, holder)
    return run


def _play(run: Run, contenders: Sequence[Contender], rounds: int, directory: Path, holder: Holder | None) -> None:
    """Starts the contenders together, and interleaves them."""
    _say(f"loading {', '.join(contender.name for contender in contenders)}")
    for model in {run.workload.model, *(contender.model for contender in run.workload.contenders)} - {None}:
        machine.drop_cache(model.files)
    with ExitStack() as stack:
        players = {
            contender.name: stack.enter_context(closing(Worker(run.workload, contender, directory)))
            for contender in contenders
        }
        if holder:
            (alone,) = players.values()  # Free RAM cannot be shared, so such a workload is played in turn.
            holder.watch(alone.pid)
        for stage in (Worker.wait, Worker.warm_up):
            for name, player in list(players.items()):
                with _dropped_on_failure(run, players, name):
                    stage(player)
        for _ in range(rounds):
            _measure_links(run)
            for case in run.workload.cases:
                for name, player in list(players.items()):
                    with _dropped_on_failure(run, players, name):
                        time.sleep(SETTLE_SECONDS)
                        sample = player.run(case)
                        _say(f"{case.name}, {name}: {sample.time:.3f} s")
                        pooled = run.samples[case.name]
                        pooled[name] = pooled.get(name, Sample()) + sample


@contextmanager
def _holding(run: Run) -> Iterator[Holder]:
    holder = Holder(run.workload.free)
    _say(f"holding {holder.held / GB:.1f} GB")
    try:
        yield holder
    finally:
        if holder.close():
            run.notes.append("**Free memory ran out, and the contender was ended.**")
            run.failed = True
        elif not holder.held:
            run.notes.append("**Less RAM was free than the title says.**")


def _measure_links(run: Run) -> None:
    time.sleep(SETTLE_SECONDS)
    for link in run.workload.least_bytes:
        for setting, rate in machine.bus_rates() if link == "bus" else machine.disk_rates(run.workload.model.files):
            run.rates[link].setdefault(setting, []).append(rate)


@contextmanager
def _dropped_on_failure(run: Run, players: dict[str, Worker], name: str) -> Iterator[None]:
    """One contender's failure is reported, and does not cost the others their figures."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        run.notes.append(f"{name}: **failed** with {error!r}")
        run.failed = True
        del players[name]


def _say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, file=sys.stderr, flush=True)
