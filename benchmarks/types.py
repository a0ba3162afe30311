"""A decoded token in each GGUF type beside llama.cpp, in RAM, on two random layers shaped like Llama 3 8B's."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

import headrace
from benchmarks import llamacpp, steps
from benchmarks.checks import Check, Settings, main, ms, steady
from benchmarks.random_gguf import LLAMA_8B, packed_types, random_gguf
from benchmarks.results import distance

SLOWEST = 2
FURTHEST = 0.05  # llama.cpp rounds its activations to 8 bits, so the logits are near, and not equal.


def race(kind: str, settings: Settings) -> Check:
    with tempfile.TemporaryDirectory(dir=settings.dir) as scratch:
        path = random_gguf(Path(scratch), LLAMA_8B.small(), kind).source
        with closing(llamacpp.LlamaCpp(path)) as peer:
            models = [headrace.from_pretrained(path, device="cpu"), peer]
            tokens = [steps.decode(model, "cpu", context=1) for model in models]
            rounds = [[steady(token, 1 if settings.small else 3) for token in tokens] for _ in range(settings.rounds)]
    ours, theirs = (median(seconds for seconds, _ in turns) for turns in zip(*rounds, strict=True))
    apart = distance(*(outputs[-1].float().numpy() for _, outputs in rounds[-1]))
    return Check(
        kind,
        f"{ours / theirs:.2f}×: {ms(ours)} against {ms(theirs)}; logits {apart:.1%} apart",
        f"at most {SLOWEST}× llama.cpp's time",
        ours <= SLOWEST * theirs,
        apart <= FURTHEST,
    )


def checks(settings: Settings) -> Iterator[Check]:
    print(f"Beside {llamacpp.build()}.\n")
    return (race(kind, settings) for kind in packed_types() if settings.wants(kind))


if __name__ == "__main__":
    main("types", checks, rounds=3, verdict="Agrees")
