"""The GPU tests and then every GPU figure, the most important first. Needs no network.

Each part is a command of its own, so it can be run alone, and one that fails costs the others nothing.
"""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks import gpu, on_gpu
from benchmarks.spec import Workload

TESTS = ["pytest -q -n 4 tests/quantization/test_triton.py", "pytest -q -n 2 tests/gpu"]
NO_TESTS = 5  # pytest's exit status when it skips a whole file, as it does without Triton.
FIGURES = [
    "benchmarks gpu-kernels",
    "benchmarks gpu-packed",
    "benchmarks gpu-experts",
    "benchmarks gpu-llama",
    "benchmarks gpu-llama-disk",
    "benchmarks gpu-flux",
    "benchmarks gpu-packed-flux",
    "benchmarks gpu-wan",
    "benchmarks gpu-wan-disk",
    "benchmarks.fit --gpu",
    "benchmarks.start --gpu",
]


def workloads(directory: Path, small: bool) -> list[Workload]:
    on_gpu.require(small)
    options = ["--dir", str(directory.resolve()), *["--small"] * small]
    tests = [f"{command} -q --collect-only" for command in TESTS] if gpu.is_simulated() else TESTS
    parts = {command: [] for command in tests} | dict.fromkeys(FIGURES, options)
    if failed := [command for command, arguments in parts.items() if not _succeeds(command, arguments)]:
        sys.exit(f"These parts failed: {', '.join(failed)}.")
    return []


def _succeeds(command: str, arguments: list[str]) -> bool:
    began = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", *command.split(), *arguments],
        cwd=Path(__file__).parents[2],
        stdout=sys.stderr if command.startswith("pytest") else None,  # Only the report goes to stdout.
    )
    verdict = {0: "passed", NO_TESTS: "was skipped"}.get(done.returncode, "**failed**")
    print(f"`python -m {command}` {verdict} in {time.monotonic() - began:.0f} s.\n", flush=True)
    return done.returncode in (0, NO_TESTS)
