"""What packing costs SmolLM2-1.7B in perplexity, and what it saves in bytes. Nothing is timed."""

import math
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import conversions, models, report
from benchmarks.spec import GB, Workload

WINDOW, WINDOWS = 512, 4
TEXT = Path(__file__).parents[1] / "opticks.txt"  # Isaac Newton, Opticks (1730), Queries 1-16. In the public domain.


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    from transformers import AutoTokenizer

    import headrace

    bf16 = models.smollm(small)
    ids = AutoTokenizer.from_pretrained(bf16.folder)(TEXT.read_text(encoding="utf-8")).input_ids
    windows = torch.tensor(ids).unfold(0, WINDOW, WINDOW)[: 1 if small else WINDOWS]
    forms = {"bf16": (bf16, None)}
    forms |= {f"storage_dtype {storage}": (bf16, storage) for storage in ("e4m3", "e5m2", "int8", "int4")}
    forms["Q4_K_M"] = (conversions.smollm_q4_k_m(directory, small), None)

    held, perplexity = {}, {}
    for name, (form, storage) in forms.items():
        options = {"device": "cpu", "storage_dtype": storage}
        held[name] = sum(headrace.plan(form.source, **options).bytes_by_tier().values())
        # In fp32, so that only the weights differ, and not the rounding of activations.
        model = headrace.from_pretrained(form.source, dtype=torch.float32, **options)
        with torch.no_grad():
            losses = [model(input_ids=window[None], labels=window[None]).loss.item() for window in windows]
        perplexity[name] = math.exp(sum(losses) / len(losses))
        print(f"{name}: {perplexity[name]:.3f}", file=sys.stderr, flush=True)
        del model
    rows = [
        {
            "Weights": name,
            "Held": f"{held[name] / GB:.2f} GB",
            "Weights in a budget": f"{held['bf16'] / held[name]:.2f}×",
            "Perplexity": f"{perplexity[name]:.3f}",
            "Change": f"{perplexity[name] / perplexity['bf16'] - 1:+.2%}",
        }
        for name in forms
    ]
    print(f"## Perplexity of SmolLM2 on {windows.numel():,} tokens of Newton's Opticks\n\n{report.table(rows)}\n")
    return iter(())
