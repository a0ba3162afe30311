"""Models of several kinds, each with a small and a large input, and the ways to load them in their own dtype."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import torch

import headrace
from benchmarks import gpu, machine, models, on_gpu, steps
from benchmarks.checks import Settings
from benchmarks.spec import Model, Step

Prepare = Callable[[torch.nn.Module, str], Step]


@dataclass(frozen=True)
class Inputs:
    small: Prepare
    large: Prepare
    first: Prepare  # The least that a new process must do for a result.


TEXT = Inputs(steps.decode, partial(steps.prompt, tokens=128), partial(steps.prompt, tokens=16))
SEQUENCES = Inputs(steps.decode_encoded, steps.encode_and_decode, partial(steps.encode_and_decode, tokens=16, answer=1))
IMAGES = Inputs(steps.classify, partial(steps.classify, images=4), steps.classify)

REAL = {  # The two smallest come first, for --small.
    "microsoft/resnet-50": ("ResNetForImageClassification", IMAGES),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("LlamaForCausalLM", TEXT),
    "google/vit-base-patch16-224": ("ViTForImageClassification", IMAGES),
    "openai/whisper-small": ("WhisperForConditionalGeneration", SEQUENCES),
    "google/flan-t5-base": ("T5ForConditionalGeneration", SEQUENCES),
    "facebook/bart-large-cnn": ("BartForConditionalGeneration", SEQUENCES),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": ("LlamaForCausalLM", TEXT),
}


@dataclass(frozen=True)
class Subject:
    name: str
    model: Model
    inputs: Inputs = TEXT
    device: str = "cpu"

    def mapped(self, **options: object) -> torch.nn.Module:
        return self.model.import_class().from_pretrained(self.model.folder, **options)

    def plain(self) -> torch.nn.Module:
        align(model := self.mapped())
        return model.to(self.device)

    def offloaded(self, budget: int | str = "auto", **options: object) -> torch.nn.Module:
        tier = "ram" if self.device == "cpu" else "vram"
        return headrace.from_pretrained(self.model.folder, device=self.device, **{tier: budget}, **options)

    def accelerated(self, budget: int, scratch: Path) -> torch.nn.Module:
        budgets = {"cpu": budget} if self.device == "cpu" else {0: budget, "cpu": 2 * self.model.nbytes}
        return self.mapped(device_map="sequential", max_memory=budgets, offload_folder=str(scratch))

    def bandwidth(self) -> float:
        """Bytes a second of the link that feeds the device, in its best setting."""

        def rates() -> Iterator[tuple[str, float]]:
            return machine.disk_rates(self.model.files) if self.device == "cpu" else machine.bus_rates()

        return median(max(rate for _, rate in rates()) for _ in range(3))


def align(model: torch.nn.Module) -> bool:
    """ResNet's file has its floats between multiples of four bytes, which changes last bits. True if any were so."""
    astray = [weight for weight in model.parameters() if weight.data_ptr() % weight.element_size()]
    for weight in astray:
        weight.data = weight.data.clone()
    return bool(astray)


def real(settings: Settings) -> Iterator[Subject]:
    for repository, (class_name, inputs) in list(REAL.items())[: 2 if settings.small else None]:
        if settings.wants(name := repository.partition("/")[2].removesuffix("-Instruct")):
            yield Subject(name, models.from_hub(repository, class_name), inputs)


def for_this_machine(settings: Settings) -> Iterator[Subject]:
    """The real models on the CPU. A machine with a GPU may have no network, so there they are random."""
    if gpu.is_simulated() and not settings.gpu:
        yield from real(settings)
        return
    on_gpu.require(settings.small)
    llamas = [("narrow llama", 4, True)] if settings.small else [("narrow llama", 32, True), ("wide llama", 8, False)]
    for name, layers, narrow in llamas:
        if settings.wants(name):
            yield Subject(f"{name} on the GPU", models.random_llama(settings.dir, layers, narrow), device=gpu.device())


class Reference:
    """The plain model's part in a comparison: the right output, the bytes that a step needs, and its compute time."""

    def __init__(self, subject: Subject, prepare: Prepare) -> None:
        model = self.model = subject.plain()
        self.step = prepare(model, subject.device)
        used: set[torch.Tensor] = set()

        def note(module: torch.nn.Module, _: object) -> None:
            if not isinstance(module, torch.nn.Embedding):  # A few rows of it are enough.
                used.update(module.parameters(recurse=False))

        with torch.nn.modules.module.register_module_forward_pre_hook(note):
            self.output = self.step()
        self.nbytes = sum(weight.nbytes for weight in used)
        for weight in model.parameters():  # Only now, since the last bits of fp32 depend on where weights are.
            weight.data = machine.copy_to(subject.device, weight.data)

    def matches(self, outputs: Iterable[torch.Tensor]) -> bool:
        return all(torch.equal(output, self.output) for output in outputs)

    def limit(self, compute: float, budget: int, bandwidth: float) -> float:
        return max(compute, (self.nbytes - budget) / bandwidth)
