"""`python -m benchmarks.ranks`: what a rank reads for a token, alone and as one of two, and a prediction for eight."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import machine, models, report
from benchmarks.spec import GB
from headrace.planning.plan import BlockSize, Need, Tier, WeightSize
from headrace.planning.planner import Planner
from headrace.transfer.batch import room_for

TARGET = 0.40
WARM_UP, TOKENS = 8, 16
PROMPT = "Explain how a water mill works."

# A dense llama of 600 GB in 16 bits, on machines that are assumed.
WIDTH, INNER, KEYS, VOCABULARY, LAYERS = 16384, 53248, 1024, 128256, 93
DISK_SPEED, BUS_SPEED = 7 * GB, 25 * GB
MACHINES = ((1, 20, 32), (8, 20, 32), (8, 20, 64), (1, 72, 32), (8, 72, 32))  # Ranks, VRAM, RAM.


def work(small: bool, ram: str, folder: Path) -> None:
    """One rank. The kernel counts its reads, and the page cache is emptied before each pass, off the clock."""
    import torch

    import headrace

    source = models.smollm(small)
    split = {"tp_plan": "auto"} if int(os.environ["WORLD_SIZE"]) > 1 else {}
    model = headrace.from_pretrained(source.folder, ram=ram, device="cpu", **split)
    passes = []

    def begin(*_: object) -> None:
        machine.drop_cache(source.folder.glob("*.safetensors"))
        passes.append([machine.bytes_read(), time.perf_counter()])

    def end(*_: object) -> None:
        passes[-1][1] = time.perf_counter() - passes[-1][1]

    model.register_forward_pre_hook(begin)
    model.register_forward_hook(end)
    prompt, count = torch.tensor([models.chat_tokens(source, PROMPT)]), WARM_UP + TOKENS + 1
    tokens = model.generate(prompt, max_new_tokens=count, min_new_tokens=count, do_sample=False)
    stats = headrace.handle(model).stats()
    result = {
        "read": (passes[-1][0] - passes[WARM_UP][0]) / TOKENS,
        "seconds": statistics.median(seconds for _, seconds in passes[WARM_UP:]),
        "spilled": stats.bytes_spilled,
        "peak": stats.peak_ram_bytes,
        "tokens": tokens[0, -count:].tolist(),
    }
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(result))
    if split:
        torch.distributed.destroy_process_group()


def launch(count: int, small: bool, ram: str) -> list[dict]:
    """The ranks divide the cores, so one and two have the same machine."""
    threads = os.environ.get("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // count, 1)))
    with tempfile.TemporaryDirectory() as folder:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        worker = ["-m", "benchmarks.ranks", "--ram", ram, "--worker", folder, *(["--small"] if small else [])]
        environment = {**os.environ, "OMP_NUM_THREADS": threads, "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run([*torchrun, f"--nproc-per-node={count}", *worker], env=environment, check=True)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(count)]


def measure(small: bool, ram: str) -> None:
    (alone,), pair = launch(1, small, ram), launch(2, small, ram)
    rows = [
        {
            "Rank": name,
            "Read a token": f"{rank['read'] / GB:.2f} GB",
            "Of one alone": f"{rank['read'] / max(alone['read'], 1):.1%}",
            "Time a token": f"{rank['seconds'] * 1000:.0f} ms",
            "Peak for weights": f"{rank['peak'] / GB:.2f} GB",
            "Written once": f"{rank['spilled'] / GB:.2f} GB",
        }
        for name, rank in (("Alone", alone), ("First of two", pair[0]), ("Second of two", pair[1]))
    ]
    print(report.table(rows))
    met = max(rank["read"] for rank in pair) <= TARGET * alone["read"]
    print(f"\nA rank reads at most {TARGET:.0%} of what one alone reads: {'met' if met else 'missed'}.")
    print(f"The tokens are {'the same' if alone['tokens'] == pair[0]['tokens'] else 'not all the same'}.\n")


def blocks_of_a_rank(count: int) -> list[BlockSize]:
    def block(name: str, rows: int, need: Need = Need.ORDERED) -> BlockSize:
        nbytes = 2 * rows * WIDTH // count
        return BlockSize(name, [WeightSize(name, nbytes, nbytes, room_for([nbytes]))], need=need)

    matrices = {"q": WIDTH, "k": KEYS, "v": KEYS, "o": WIDTH, "gate": INNER, "up": INNER, "down": INNER}
    layers = [block(f"{layer}.{name}", rows) for layer in range(LAYERS) for name, rows in matrices.items()]
    return [block("embedding", VOCABULARY, Need.ROWS), *layers, block("head", VOCABULARY)]


def predict() -> None:
    print(f"Predicted, not measured, for {sum(block.nbytes for block in blocks_of_a_rank(1)) / GB:.0f} GB:\n")
    rows = []
    for count, vram, ram in MACHINES:
        planner = Planner(blocks_of_a_rank(count), fixed={"": 2 * WIDTH * (2 * LAYERS + 1)})
        plan = planner.plan("cuda", {Tier.VRAM: int(vram * GB), Tier.RAM: int(ram * GB)})
        disk, bus = plan.disk_bytes_per_pass, plan.bus_bytes_per_pass
        seconds = max(disk / DISK_SPEED, bus / BUS_SPEED)
        rows.append(
            {
                "GPUs": str(count),
                "`vram` each": f"{vram} GB",
                "`ram` each": f"{ram} GB",
                "A rank reads": f"{disk / GB:.1f} GB",
                "A rank copies": f"{bus / GB:.1f} GB",
                "Least time a pass": f"{seconds:.2f} s",
            }
        )
    print(report.table(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="SmolLM2-135M in 80MB, in place of 1.7B in 1GB")
    parser.add_argument("--ram", help="each rank's budget")
    parser.add_argument("--predict", action="store_true", help="measure nothing")
    parser.add_argument("--worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    ram = arguments.ram or ("80MB" if arguments.small else "1GB")
    if arguments.worker:
        work(arguments.small, ram, arguments.worker)
        return
    if not arguments.predict:
        measure(arguments.small, ram)
    predict()


if __name__ == "__main__":
    main()
