"""`python -m benchmarks.serve`: what `headrace serve` gives one client, many clients, a known prefix and a long day."""

import argparse
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise

import openai
import psutil
import torch
import transformers

import headrace

MODEL, SMALL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
CROWDS = {8: 7, 32: 20}
"""Clients, and the target for their tokens/s as a multiple of one client's."""
TOKENS = 12
PREFIX = 1500
PARTS = ("clients", "prefix", "endurance")
WORD = 1000
"""An ordinary token. With a bias towards it, no answer ends early."""

Row = tuple[str, str, str, bool | None]
"""The work, the result, the target, and whether that was met."""


@contextmanager
def server(model: str, *options: str) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    command = [sys.executable, "-m", "headrace", "serve", model, "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as reader:
        try:
            for line in process.stderr:
                if line.startswith("Serving"):
                    break
                sys.stderr.write(line)
            else:
                sys.exit("The server did not start.")
            reader.submit(sys.stderr.writelines, process.stderr)
            with openai.OpenAI(base_url=line.split()[-1], api_key="none", max_retries=0, timeout=1200) as client:
                yield client, psutil.Process(process.pid)
        finally:
            process.send_signal(signal.SIGTERM)


def random_prompt(chance: random.Random, length: int) -> list[int]:
    return [chance.randrange(WORD, 20 * WORD) for _ in range(length)]


def arrivals(client: openai.OpenAI, prompt: list[int], count: int, delay: float = 0.0) -> list[float]:
    """When each token came."""
    time.sleep(delay)
    options = {"max_tokens": count, "temperature": 0, "logit_bias": {str(WORD): 100}}
    stream = client.completions.create(model="", prompt=prompt, stream=True, **options)
    times = [time.perf_counter() for chunk in stream if chunk.choices[0].text]
    assert len(times) == count
    return times


def mean_gap(times: list[float]) -> float:
    return (times[-1] - times[0]) / (len(times) - 1)


def generate_seconds(name: str, ram: str) -> float:
    """For a token, the first apart."""
    model, times = headrace.from_pretrained(name, ram=ram), []

    def note_time(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[:, WORD] += 100
        int(scores.argmax())  # It waits for the device.
        times.append(time.perf_counter())
        return scores

    prompt = torch.tensor([[WORD] * 4], device=model.device)
    model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=TOKENS + 1, logits_processor=[note_time]
    )
    headrace.handle(model).release()
    return mean_gap(times[1:])


@torch.no_grad()
def plain_seconds(name: str) -> dict[int, float]:
    """For a pass of the plain model on the CPU, all in memory, by the size of its batch."""
    model, seconds = transformers.AutoModelForCausalLM.from_pretrained(name), {}
    for rows in (1, 1, *CROWDS):  # The first pass reads the file.
        started = time.perf_counter()
        model(torch.full((rows, 1), WORD))
        seconds[rows] = time.perf_counter() - started
    return seconds


def clients(client: openai.OpenAI, alone: float, plain: dict[int, float]) -> Iterator[Row]:
    chance = random.Random(0)
    one = mean_gap(arrivals(client, random_prompt(chance, 4), TOKENS + 1)[1:])
    result = f"{1 / one:.2f} tokens/s, and `generate` {1 / alone:.2f}: {one / alone - 1:+.1%} time"
    yield "One client", result, "within 5%", one <= 1.05 * alone
    for size, target in CROWDS.items():
        prompts = [random_prompt(chance, 4) for _ in range(size)]
        started = time.perf_counter()
        with ThreadPoolExecutor(size) as pool:  # They arrive in the course of two passes.
            streams = [
                pool.submit(arrivals, client, prompt, TOKENS, 2 * one * n / size) for n, prompt in enumerate(prompts)
            ]
        times = [stream.result() for stream in streams]
        overall = size * TOKENS / (time.perf_counter() - started)
        all_in, first_out = max(own[0] for own in times), min(own[-1] for own in times)
        gaps = [after - before for own in times for before, after in pairwise(own) if all_in <= before < first_out]
        gap = statistics.median(gaps)
        result = (
            f"{size / gap:.1f} tokens/s while all are in, {size / gap * one:.1f}×; "
            f"{overall * one:.1f}× with the prompts, the arriving and the leaving"
        )
        yield f"{size} clients", result, f"{target}×", size / gap * one >= target
        yield f"A pass of {size} tokens", f"{gap:.2f} s; the plain model in memory takes {plain[size]:.2f} s", "", None


def prefix(client: openai.OpenAI) -> Iterator[Row]:
    chance = random.Random(1)
    shared, waits = random_prompt(chance, PREFIX), []
    for _ in range(2):
        started = time.perf_counter()
        waits.append(arrivals(client, shared + random_prompt(chance, 12), 1)[0] - started)
    result = f"first token after {waits[1]:.2f} s, and the first request's after {waits[0]:.1f} s"
    yield f"A second request with the same {PREFIX:,} tokens", result, "a tenth", waits[1] <= waits[0] / 10


def endurance(count: int) -> Iterator[Row]:
    """On a small random model in float32, whose answers do not depend on the company that they have in a pass."""
    torch.manual_seed(0)
    chance, tokenizer = random.Random(2), transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=2 * WORD, initializer_range=0.3, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config).eval()
    prompts = torch.randint(WORD, 2 * WORD, (count, 24))
    prompts[::2, :16] = prompts[0, :16]
    answers = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=4, pad_token_id=0)
    expected = tokenizer.batch_decode(answers[:, -4:], skip_special_tokens=True)
    kinds = chance.choices(["good", "cancelled", "bad"], [18, 1, 1], k=count)

    def is_right(number: int) -> bool:
        kind, prompt = kinds[number], prompts[number].tolist() + [-1] * (kinds[number] == "bad")
        try:
            length = 1000 if kind == "cancelled" else 4
            with client.completions.create(model="", prompt=prompt, max_tokens=length, stream=True) as stream:
                if kind == "cancelled":
                    return bool(next(stream))
                return "".join(chunk.choices[0].text for chunk in stream) == expected[number] and kind == "good"
        except openai.APIError as error:
            return kind == "bad" and isinstance(error, openai.BadRequestError)

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        with server(folder, "--ram", "min", "--device", "cpu") as (client, process), ThreadPoolExecutor(32) as pool:
            right, resident = 0, []
            for quarter in torch.arange(count).chunk(4):
                right += sum(pool.map(is_right, quarter.tolist()))
                resident.append(process.memory_info().rss / 1e6)
    work = f"{count:,} requests, {count - kinds.count('good')} cancelled or bad, on a small model"
    yield work, f"{count - right} lost or wrong", "none", right == count
    result = ", ".join(f"{size:.0f}" for size in resident) + " MB"
    yield "Its memory after each quarter", result, "flat, within 2%", resident[-1] <= 1.02 * resident[0]


def measure(name: str, ram: str, parts: list[str], requests: int) -> Iterator[Row]:
    if "clients" in parts:
        plain, alone = plain_seconds(name), generate_seconds(name, ram)
    if {"clients", "prefix"} & set(parts):
        with server(name, "--ram", ram) as (client, _):
            if "clients" in parts:
                yield from clients(client, alone, plain)
            if "prefix" in parts:
                yield from prefix(client)
    if "endurance" in parts:
        yield from endurance(requests)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serve", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--small", action="store_true", help="a small model, to check that the benchmark runs")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "deprecated")  # The client says so of /v1/completions.
    transformers.logging.disable_progress_bar()
    name, ram = (SMALL_MODEL, "150MB") if args.small else (MODEL, "1GB")
    print(f"{name} in {ram}\n\n| Work | Result | Target | Met |\n|---|---|---|---|")
    is_wrong = False
    for work, result, target, met in measure(name, ram, args.only, 400 if args.small else 2000):
        print(f"| {work} | {result} | {target} | {'' if met is None else 'yes' if met else 'no'} |", flush=True)
        is_wrong |= target == "none" and not met
    return int(is_wrong)


if __name__ == "__main__":
    sys.exit(main())
