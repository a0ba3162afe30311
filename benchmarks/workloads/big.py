"""A 30 GB random llama in 18 GB on the CPU, for a machine with less RAM than the model."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import llamacpp, machine, models, steps, targets
from benchmarks.contenders import ACCELERATE, HEADRACE, MMAP, load_mapped
from benchmarks.random_gguf import Shape, random_gguf
from benchmarks.spec import GB, MB, Case, Contender, Model, Workload

REAL_LAYERS = 4  # Together far bigger than a CPU's caches.


def load_few_layers(workload: Workload, scratch: Path) -> torch.nn.Module:
    """A model of full depth that fits in RAM, since its layers share the weights of the first few."""
    model = load_mapped(workload, scratch)
    layers = model.model.layers
    for index, layer in enumerate(layers):
        layer.load_state_dict(layers[index % REAL_LAYERS].state_dict(keep_vars=True), assign=True)
    for weight in model.parameters():
        weight.data = machine.copy_to(workload.device, weight.data)
    return model


FEW_LAYERS = Contender(
    "plain",
    load_few_layers,
    same_output=False,
    note=f"the model does not fit, so compute is scaled from {REAL_LAYERS} layers in RAM, repeated to the full depth.",
)


def _llama_cpp(model: Model, directory: Path) -> Contender:
    config = json.loads((model.folder / "config.json").read_text())
    sizes = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
    shape = Shape("llama", "llama", *(config[size] for size in sizes.split()))
    peer = llamacpp.beyond_ram(random_gguf(directory, shape, "BF16") if llamacpp.installed() else model)
    return replace(peer, note=f"{peer.note} Its file is a bf16 GGUF of the same shapes.")


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    model = models.random_llama(directory, 68, small)
    goals = [targets.faster_than_peers(3), targets.ram_over_budget(), targets.identical()]
    yield Workload(
        "A random llama",
        model,
        [Case("A decoded token", steps.decode, 3, goals)],
        [FEW_LAYERS, MMAP, ACCELERATE, _llama_cpp(model, directory), HEADRACE],
        ram=280 * MB if small else 18 * GB,
        rounds=1,
        in_turn=True,
        reference="mmap",
    )
