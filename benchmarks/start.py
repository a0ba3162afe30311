"""From the start to the first token or step, with a cold cache and with a warm one."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import machine, steps, subjects
from benchmarks.checks import Check, Settings, main, ms, quieten, timed
from benchmarks.spec import GB
from benchmarks.subjects import Subject

Start = Callable[[Subject, str, Path], tuple[float, object]]
"""Starts the named contender with a scratch folder. Returns the seconds, and the output."""

# The cache, our contender, the other, and how many times as fast ours is to be.
RACES = [("cold", "headrace", "plain", 0.8), ("warm", "headrace", "plain", 0.8), ("cold", "streaming", "accelerate", 2)]
PROMPT = "What is a headrace?"
SCRIPT = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, prompt, *offload = sys.argv[1:]
options = offload and dict(device_map="sequential", max_memory={"cpu": int(offload[0])}, offload_folder=offload[1])
model, tokenizer = AutoModelForCausalLM.from_pretrained(folder, **dict(options)), AutoTokenizer.from_pretrained(folder)
inputs = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
ids = inputs.convert_to_tensors("pt", prepend_batch_axis=True)["input_ids"]
print(tokenizer.decode(model.generate(ids, max_new_tokens=1)[0, -1]))
"""


def streaming_budget(subject: Subject) -> int:
    return subject.model.nbytes // 3


def first_step(subject: Subject, contender: str, scratch: Path) -> tuple[float, object]:
    quieten()
    device = subject.device
    machine.start_driver(device)
    load = {
        "plain": partial(subject.mapped, **({} if device == "cpu" else {"device_map": device})),
        "headrace": subject.offloaded,
        "streaming": partial(subject.offloaded, streaming_budget(subject)),
        "accelerate": partial(subject.accelerated, streaming_budget(subject), scratch),
    }[contender]
    loading, model = timed(load, device)
    running, output = timed(step := subject.inputs.first(model, device), device)
    if contender == "plain" and subjects.align(model):
        output = step()
    return loading + running, output.tolist()


def after_imports(subject: Subject, contender: str, scratch: Path) -> tuple[float, object]:
    """In a fork of a process that has imported the libraries, and done nothing else."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(first_step, subject, contender, scratch).result()


def whole_process(subject: Subject, contender: str, scratch: Path) -> tuple[float, object]:
    """`headrace run` against the shortest script that does the same."""
    folder, budget = str(subject.model.folder), str(streaming_budget(subject))
    run = ["-m", "headrace", "run", folder, PROMPT, "--device", "cpu", "--max-new-tokens", "1"]
    arguments = {
        "plain": ["-c", SCRIPT, folder, PROMPT],
        "headrace": run,
        "streaming": [*run, "--ram", budget],
        "accelerate": ["-c", SCRIPT, folder, PROMPT, budget, str(scratch)],
    }[contender]
    seconds, done = timed(lambda: subprocess.run([sys.executable, *arguments], capture_output=True, text=True))
    if done.returncode:
        raise RuntimeError(f"{contender} failed: {done.stderr}")
    return seconds, done.stdout.strip()


def races(title: str, start: Start, subject: Subject, directory: Path, rounds: int) -> Iterator[Check]:
    seconds, outputs = defaultdict(list), defaultdict(list)
    for number in range(rounds):
        for cache, *contenders, _ in RACES:
            for contender in contenders[:: -1 if number % 2 else 1]:
                (machine.drop_cache if cache == "cold" else fill_cache)(subject.model.files)
                with tempfile.TemporaryDirectory(dir=directory) as scratch:
                    taken, output = start(subject, contender, Path(scratch))
                seconds[cache, contender].append(taken)
                outputs[contender].append(output)
    for cache, ours, other, factor in RACES:
        mine, theirs = median(seconds[cache, ours]), median(seconds[cache, other])
        yield Check(
            f"{subject.name}, {title}, {cache}, {'in a third of its size' if ours == 'streaming' else 'fits'}",
            f"{theirs / mine:.2f}×: {ms(mine)} against {ms(theirs)}",
            f"{factor}× the speed of {other}",
            theirs / mine >= factor,
            all(output == outputs["plain"][0] for output in outputs[ours]),
        )


def fill_cache(files: list[Path]) -> None:
    buffer = bytearray(machine.MIB)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def checks(settings: Settings) -> Iterator[Check]:
    chosen = list(subjects.for_this_machine(settings))
    classes = [subject.model.import_class().__module__ for subject in chosen]
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or an import that looks for a GPU would bar forks from it.
    multiprocessing.set_forkserver_preload(["benchmarks.subjects", "headrace.api", "accelerate", *classes])
    for subject in chosen:
        yield from races("after the imports", after_imports, subject, settings.dir, settings.rounds)
    # The models for a GPU are random, and have no tokenizer.
    for subject in [subject for subject in chosen if subject.inputs is subjects.TEXT and subject.device == "cpu"][-1:]:
        # On a CPU without bf16 instructions, a prompt's computation would hide the loading.
        brief = replace(subject, inputs=replace(subject.inputs, first=partial(steps.prompt, tokens=1)))
        yield from races("one token, after the imports", after_imports, brief, settings.dir, settings.rounds)
        print(f"Fresh memory: {machine.fresh_memory_rate(subject.model.nbytes) / GB:.1f} GB/s.\n")
        yield from races("all of `headrace run`", whole_process, subject, settings.dir, settings.rounds)


if __name__ == "__main__":
    main("start", checks)
