"""Does headrace, with no options, leave memory free on a small machine? The kernel counts.

Each model runs short inputs, at first alone and then while another program takes a third of the memory. Then it gets a
long input. Each phase is cut off after some seconds, since a whole long pass would take an hour on a few cores.
"""

import argparse
import json
import math
import os
import struct
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch

import headrace
from benchmarks import steps
from benchmarks.holder import RESERVE_BYTES, Holder
from benchmarks.random_gguf import QWEN3_30B_A3B, QWEN3_32B, random_gguf
from benchmarks.spec import GB
from headrace.backends import host

KINDS = "sparse", "packed", "dense", "diffusion"
PHASES = "loading", "short", "growing", "long"
GROWING = """
import sys, time
nbytes, seconds, held = int(sys.argv[1]), float(sys.argv[2]), []
for _ in range(50):
    held.append(b"x" * (nbytes // 50))
    time.sleep(seconds / 50)
sys.stdin.read()
"""


def load(kind: str, directory: Path) -> torch.nn.Module:
    """Qwen3-30B-A3B and Qwen3-32B in Q4_K_M, a 26 GB llama, and FLUX.1."""
    if kind in ("sparse", "packed"):
        model = random_gguf(directory, QWEN3_30B_A3B if kind == "sparse" else QWEN3_32B)
        return headrace.from_pretrained(model.source, device="cpu")
    with headrace.empty_weights():
        if kind == "dense":
            from transformers import LlamaConfig, LlamaForCausalLM

            model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=60, intermediate_size=14336, num_key_value_heads=8))
        else:
            from diffusers import FluxTransformer2DModel

            model = FluxTransformer2DModel()
    if not (path := directory / f"zeros-{kind}.safetensors").exists():
        write_zeros(path, model.state_dict())
    headrace.offload(model.eval(), checkpoint=path, device="cpu", dtype=torch.bfloat16)
    return model


def write_zeros(path: Path, state: dict[str, torch.Tensor]) -> None:
    """As a hole in the file, which takes no disk. Memory is used as it is for any other values."""
    header, end = {}, 0
    for name, tensor in state.items():
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [end, end := end + 2 * tensor.numel()]}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.write_bytes(struct.pack("<Q", len(encoded)) + encoded)
    os.truncate(path, 8 + len(encoded) + end)


def step_of(model: torch.nn.Module, kind: str, tokens: int) -> Callable[[], object]:
    if kind == "diffusion":
        return steps.flux(model, "cpu", image_tokens=tokens, text_tokens=min(tokens, 512))
    ids = steps.token_ids(model, "cpu", min(tokens, 1024), batch=math.ceil(tokens / 1024))
    return torch.no_grad()(lambda: model(input_ids=ids, use_cache=True, logits_to_keep=1))


def pretend(free: int) -> None:
    """Have headrace see a machine with `free` bytes, less what the kernel counts for this process and its children."""
    processes = [psutil.Process()]
    before = processes[0].memory_info().rss

    def memory() -> tuple[int, int]:
        used = -before
        for process in (*processes, *others):
            with suppress(psutil.Error):
                used += process.memory_info().rss
        return max(free - used, 0), 2 * free

    host.memory = memory


others: list[psutil.Popen] = []


def work(kind: str, free: int, options: argparse.Namespace) -> None:
    """Prints the least that was free in each phase, and the weights in memory at its end."""
    least, weights, phase = dict.fromkeys(PHASES, free), {}, "loading"

    def watch() -> None:
        while True:
            now = phase
            least[now] = min(least[now], host.memory()[0])
            time.sleep(0.01)

    def enter(new: str, seconds: float) -> None:
        nonlocal phase
        weights[phase], phase = handle.stats().ram_bytes, new
        time.sleep(seconds)

    def direct() -> None:
        enter("short", options.seconds / 2)
        command = [sys.executable, "-c", GROWING, str(free // 3), str(options.seconds * 0.8)]
        others.append(psutil.Popen(command, stdin=subprocess.PIPE))
        enter("growing", options.seconds)
        others.pop().communicate()
        enter("long", 0)
        has_begun.wait()
        time.sleep(options.seconds)
        enter("long", 0)
        print(json.dumps([least, weights]), flush=True)
        os._exit(0)

    def cut_short(*_: object) -> None:
        if phase == "long" and not has_begun.is_set():
            raise TimeoutError

    threading.Thread(target=watch, daemon=True).start()
    model, has_begun = load(kind, options.dir), threading.Event()
    handle, short = headrace.handle(model), step_of(model, kind, 1)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(cut_short)
    threading.Thread(target=direct, daemon=True).start()
    with suppress(TimeoutError):
        while True:
            short()
    long = step_of(model, kind, max(free // GB, 1) * 4096)
    has_begun.set()
    while True:
        long()


def share(directory: Path) -> None:
    models = [load("dense", directory) for _ in range(3)]
    print(json.dumps([headrace.handle(model).plan.budgets["ram"] for model in models]))


def in_worker(job: str, free: int, holder: Holder | None) -> list | None:
    """None if it failed, or was ended for taking the last of the memory."""
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--worker", job, str(free)]
    worker = subprocess.Popen(command, stdout=subprocess.PIPE)
    if holder:
        holder.watch(worker.pid)
    output = worker.communicate()[0]
    return None if worker.returncode else json.loads(output.splitlines()[-1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, required=True, help="where the models are, or are to be written")
    parser.add_argument("--free", type=float, nargs="+", default=[4, 8], help="in GB")
    parser.add_argument("--only", nargs="+", choices=(*KINDS, "shares"), default=(*KINDS, "shares"))
    parser.add_argument("--seconds", type=float, default=4, help="for a phase")
    parser.add_argument("--pretend", action="store_true", help="hold no RAM, and count only this benchmark's processes")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        job, free = options.worker[0], int(options.worker[1])
        if options.pretend:
            pretend(free)
        share(options.dir) if job == "shares" else work(job, free, options)
        return 0

    print("In GB: the least that was free in each phase, and in brackets the weights in RAM at its end.\n")
    print(f"| Free | Model | {' | '.join(PHASES)} |\n{'|---' * (2 + len(PHASES))}|", flush=True)
    failed, jobs = False, options.only
    for free in (int(size * GB) for size in options.free):
        holder = None if options.pretend else Holder(free)
        for job in jobs:
            if (result := in_worker(job, free, holder)) is None:
                failed, cells = True, ["FAILED"]
            elif job == "shares":
                failed |= max(result) > 1.1 * min(result)
                cells = [f"three equal models get {', '.join(f'{size / GB:.2f}' for size in result)}"]
            else:
                failed |= min(result[0].values()) < min(RESERVE_BYTES, free // 50)
                cells = [f"{result[0][phase] / GB:.2f} ({result[1][phase] / GB:.2f})" for phase in PHASES]
            print(f"| {free / GB:g} | {job} | {' | '.join(cells)} |", flush=True)
        failed |= bool(holder and holder.close())
        jobs = [job for job in jobs if job != "shares"]
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
