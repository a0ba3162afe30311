"""Real models in packed forms, which are made once."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import llamacpp
from benchmarks.models import creating, smollm
from benchmarks.spec import Gguf, Model


def smollm_q4_k_m(directory: Path, small: bool) -> Gguf:
    return to_q4_k_m(smollm(small), directory, _smollm_name(small))


def smollm_fp8(directory: Path, small: bool) -> Model:
    return to_fp8(smollm(small), directory, _smollm_name(small))


def _smollm_name(small: bool) -> str:
    return "smollm2-135m" if small else "smollm2-1.7b"


def to_q4_k_m(model: Model, directory: Path, name: str) -> Gguf:
    """The file that users would download: from llama.cpp's own converter and quantizer."""
    packed = Gguf(directory / f"{name}-Q4_K_M")
    if packed.folder.exists():
        return packed
    converter = Path(os.environ.get("LLAMA_CPP", "llama.cpp"), "convert_hf_to_gguf.py")
    if not converter.exists() or not llamacpp.installed():
        sys.exit(f"Making {packed.source} takes llama-cpp-python and $LLAMA_CPP: see benchmarks/README.md.")
    with creating(packed.folder) as draft:
        bf16 = draft / "bf16.gguf"
        command = [sys.executable, converter, model.folder, "--outtype", "bf16", "--outfile", bf16]
        subprocess.run([*command, "--model-name", name], check=True, stdout=sys.stderr)
        llamacpp.quantize(bf16, Gguf(draft).source)
        bf16.unlink()
    return packed


def to_fp8(model: Model, directory: Path, name: str) -> Model:
    """Every matrix in e4m3, with a scale for each row."""
    from safetensors.torch import load_file, save_file

    packed = replace(model, folder=directory / f"{name}-fp8")
    if packed.folder.exists():
        return packed
    with creating(packed.folder) as draft:
        state = load_file(model.files[0])
        for key in [key for key, weight in state.items() if weight.dim() == 2]:
            values = state[key].float()
            scale = state[f"{key}_scale"] = values.abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
            state[key] = (values / scale).to(torch.float8_e4m3fn)
        save_file(state, draft / "model.safetensors")
        shutil.copyfile(model.folder / "config.json", draft / "config.json")
    return packed
