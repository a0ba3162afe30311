"""A random Flux with a third of its blocks, all in VRAM, in Q4_K and in fp8, beside diffusers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import torch

from benchmarks import models, on_gpu, random_gguf, targets
from benchmarks.contenders import HEADRACE, PLAIN, load_mapped
from benchmarks.spec import Case, Contender, Gguf, Model, Workload
from benchmarks.workloads import gpu_flux

Type = gguf.GGMLQuantizationType


def workloads(directory: Path, small: bool) -> Iterator[Workload]:
    on_gpu.require(small, "diffusers")
    wide = gpu_flux.flux(directory, small)
    case = Case("A step at 512×512", gpu_flux.step(512, small), 5)
    settings = {"rounds": 2, "exact": False, "vram": on_gpu.room_for(wide)}

    cases = [replace(case, targets=[targets.faster_than(1.5, "diffusers")])]
    contenders = [
        Contender("diffusers", partial(_diffusers, wide), ["diffusers"], peer=True, note="its own GGUF path."),
        replace(HEADRACE, load=partial(_headrace, wide)),
    ]
    yield Workload(f"{gpu_flux.TITLE} in Q4_K", _as_gguf(wide), cases, contenders, reference="diffusers", **settings)

    contenders = [
        PLAIN,
        Contender("diffusers", _layerwise, ["diffusers"], peer=True, note="its layerwise casting."),
        replace(HEADRACE, load=partial(HEADRACE.load, storage_dtype="fp8")),
    ]
    yield Workload(f"{gpu_flux.TITLE} in fp8", wide, [case], contenders, **settings)


def _as_gguf(wide: Model) -> Gguf:
    """As in published files, the matrices of the blocks are packed, and the rest is not."""
    model = Gguf(wide.folder.with_name(f"{wide.folder.name}-Q4_K"), wide.library, wide.class_name)
    if not model.folder.exists():
        cls = wide.import_class()
        with torch.device("meta"):
            state = cls.from_config(cls.load_config(wide.folder)).state_dict()
        tensors = {
            name: (tensor.shape, Type.Q4_K if tensor.ndim == 2 and "blocks." in name else Type.F32)
            for name, tensor in state.items()
        }
        with models.creating(model.folder) as draft:
            random_gguf.write(Gguf(draft).source, gguf.GGUFWriter(None, "flux"), tensors)
    return model


def _diffusers(wide: Model, workload: Workload, scratch: Path) -> torch.nn.Module:
    from diffusers import GGUFQuantizationConfig

    model = wide.import_class().from_single_file(
        str(workload.model.source),
        config=str(wide.folder),
        quantization_config=GGUFQuantizationConfig(compute_dtype=torch.bfloat16),
        torch_dtype=torch.bfloat16,
    )
    return model.to(workload.device)


def _headrace(wide: Model, workload: Workload, scratch: Path) -> torch.nn.Module:
    import headrace

    return headrace.from_pretrained(
        workload.model.source, config=wide.folder, device=workload.device, dtype=torch.bfloat16, vram=workload.vram
    )


def _layerwise(workload: Workload, scratch: Path) -> torch.nn.Module:
    model = load_mapped(workload, scratch)
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    return model.to(workload.device)
