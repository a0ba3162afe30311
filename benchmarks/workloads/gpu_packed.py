"""A random Llama 3 8B in Q4_K_M, all in VRAM, against the same shapes in bf16."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks import on_gpu, random_gguf, steps, targets
from benchmarks.contenders import HEADRACE
from benchmarks.spec import Case, Contender, Workload


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    on_gpu.require(small)
    shape = on_gpu.tiny(random_gguf.LLAMA_8B) if small else random_gguf.LLAMA_8B
    model = random_gguf.random_gguf(directory, shape)
    contenders = [
        Contender("plain", partial(_unpacked, shape), same_output=False, note="other random weights, in bf16."),
        replace(HEADRACE, name="not-fused", load=partial(HEADRACE.load, fused=False), note="`fused=False`."),
        HEADRACE,
    ]
    goals = [targets.faster_than(1, "not-fused")]
    cases = [
        Case("A decoded token", steps.decode, 10, goals),
        Case("A 256-token prompt", partial(steps.prompt, tokens=16 if small else 256), 3, goals),
    ]
    vram = on_gpu.room_for(model)
    yield Workload("A random llama in Q4_K_M", model, cases, contenders, vram=vram, reference="not-fused", exact=False)


def _unpacked(shape: random_gguf.Shape, workload: Workload, scratch: Path) -> torch.nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.inner,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
    )
    with torch.device(workload.device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
