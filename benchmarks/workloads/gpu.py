"""The GPU tests and then every GPU figure, the most important first. Needs no network.

Each part is a command of its own, so it can be run alone, and one that fails costs the others nothing.
"""

import subprocess
import sys
import time
from pathlib import Path

from benchmarks import on_gpu
from benchmarks.spec import Workload

TESTS = "pytest -q tests/quantization/test_triton.py tests/gpu"
FIGURES = [
    "benchmarks gpu-kernels",
    "benchmarks gpu-packed",
    "benchmarks gpu-experts",
    "benchmarks gpu-packed-flux",
    "benchmarks gpu-llama",
    "benchmarks gpu-llama-disk",
    "benchmarks gpu-flux",
    "benchmarks gpu-wan",
    "benchmarks gpu-wan-disk",
    "benchmarks.fit",
    "benchmarks.start",
]


def workloads(directory: Path, small: bool) -> list[Workload]:
    on_gpu.require(small)
    options = ["--dir", str(directory.resolve()), *["--small"] * small]
    parts = {TESTS: [], **dict.fromkeys(FIGURES, options)}
    if failed := [command for command, arguments in parts.items() if not _succeeds(command, arguments)]:
        sys.exit(f"These parts failed: {', '.join(failed)}.")
    return []


def _succeeds(command: str, arguments: list[str]) -> bool:
    began = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", *command.split(), *arguments],
        cwd=Path(__file__).parents[2],
        stdout=sys.stderr if command == TESTS else None,  # Only the report goes to stdout.
    )
    verdict = "**failed**" if done.returncode else "passed"
    print(f"`python -m {command}` {verdict} in {time.monotonic() - began:.0f} s.\n", flush=True)
    return not done.returncode
