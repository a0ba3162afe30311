"""Replay a real model's routing against policies for a cache of experts: `python -m benchmarks.expert_cache`."""

import argparse
from pathlib import Path

import numpy as np
import torch

from benchmarks.__main__ import DEFAULT_DIRECTORY
from benchmarks.models import GRANITE

PROMPTS = [
    "Explain in detail how a water wheel turns a millstone.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Raconte une longue histoire sur un renard qui apprend à nager.",
    "A train covers 180 km in 2.5 hours, then 90 km in 45 minutes. Work out its mean speed step by step.",
]
SHARES = [0.1, 0.25, 0.5]
HALF_LIVES = [2, 4, 8, 16, 32, 64, 128]


def record(tokens):
    """Two arrays over decoded tokens and layers: the experts used, and all experts in the order of a guess.

    The guess is the layer's router applied to the previous layer's router input.
    """
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(GRANITE)
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    routers = [layer.block_sparse_moe.router for layer in model.model.layers]
    inputs = []
    for router in routers:
        router.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    for prompt in PROMPTS:
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        model.generate(**ids, do_sample=False, max_new_tokens=tokens + 1, min_new_tokens=tokens + 1)
    decoded = torch.cat([x for x in inputs if len(x) == 1]).unflatten(0, (-1, len(routers)))

    def logits(states):
        return torch.stack([states[:, at] @ router.weight.T for at, router in enumerate(routers)], 1).float()

    used = logits(decoded).topk(model.config.num_experts_per_tok).indices
    return used.numpy(), logits(decoded.roll(1, 1)).argsort(descending=True).numpy()


def numbered(used, experts):
    """A row for each call of a layer, in which the experts of all layers have numbers of their own."""
    return (used + experts * np.arange(used.shape[1])[:, None]).reshape(-1, used.shape[2])


def scores(uses, layers):
    """For each policy, the score that each use leaves its expert with. `uses` has a row for each call of a layer."""

    def fold(update, first, steps):
        state, result = np.full(uses.max() + 1, first, float), np.empty(uses.shape)
        for step in steps:
            result[step], state[uses[step]] = update(state[uses[step]], step)
        return result

    def forward(update, first):
        return fold(lambda old, step: (update(old, step),) * 2, first, range(len(uses)))

    yield "Optimal", fold(lambda following, step: (following, -step), -np.inf, reversed(range(len(uses))))
    yield "LRU", forward(lambda _, step: step, 0)
    yield "LFU", forward(lambda count, _: count + 1, 0)
    for life in HALF_LIVES:
        # Growing the worth of new uses ranks the same as decaying the old ones. Logarithms keep it finite.
        yield (
            f"LFU, half-life {life}",
            forward(lambda old, step, life=life: np.logaddexp2(old, step // layers / life), -np.inf),
        )


def replay(uses, score, size, admission):
    """The hit rate of a cache that evicts the lowest score. With `admission`, a miss must beat its victim to enter.

    Without it, every expert of a call must be in the cache at once, so none of them can be the victim.
    """
    held = np.full(uses.max() + 1, np.inf)
    cached, hits = set(), 0
    for experts, values in zip(uses.tolist(), score.tolist(), strict=True):
        missed = []
        for expert, value in zip(experts, values, strict=True):
            if expert in cached:
                held[expert] = value if admission else np.inf
                hits += 1
            else:
                missed.append((expert, value))
        for expert, value in missed:
            if len(cached) == size:
                victim = int(held.argmin())
                if admission and value <= held[victim]:
                    continue
                cached.remove(victim)
                held[victim] = np.inf
            cached.add(expert)
            held[expert] = value if admission else np.inf
        if not admission:
            held[experts] = values
    return hits / uses.size


def recall(used, guessed):
    return (used[..., None] == guessed[..., None, :]).any(-1).mean()


def report(used, ranked):
    passes, layers, top = used.shape
    experts = ranked.shape[-1]
    uses = numbered(used, experts)
    print(f"{passes} decoded tokens, {layers} layers, {top} of {experts} experts.")
    print("Hit rates are without / with admission control.\n")
    print(
        "| Policy | "
        + " | ".join(f"{share:.0%} cached" for share in SHARES)
        + " |\n"
        + "|---" * (len(SHARES) + 1)
        + "|"
    )
    for name, score in scores(uses, layers):
        rates = [
            [replay(uses, score, int(share * layers * experts), each) for each in (False, True)] for share in SHARES
        ]
        print(f"| {name} | " + " | ".join(f"{always:.1%} / {guarded:.1%}" for always, guarded in rates) + " |")
    print("\n| Guess | Share of used experts guessed | Share of guesses used |\n|---|---|---|")
    guesses = {"The last token's": (used[1:], used[:-1])}
    for count in (top // 2, top, top * 3 // 2):
        guesses[f"Best {count} by the router, a layer early"] = (used[:, 1:], ranked[:, 1:, :count])
    for name, (actual, guessed) in guesses.items():
        print(f"| {name} | {recall(actual, guessed):.1%} | {recall(guessed, actual):.1%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=DEFAULT_DIRECTORY, help="where the trace is kept")
    parser.add_argument("--tokens", type=int, default=100, help="tokens to decode for each prompt")
    args = parser.parse_args()
    path = args.dir / f"routing-{args.tokens}.npz"
    if not path.exists():
        args.dir.mkdir(parents=True, exist_ok=True)
        with torch.no_grad():
            np.savez_compressed(path, *record(args.tokens))
    with np.load(path) as trace:
        report(*trace.values())


if __name__ == "__main__":
    main()
