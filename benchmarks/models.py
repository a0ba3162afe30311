"""The models: real ones from the hub, and random bf16 ones that are written once, in bounded memory."""

import json
import shutil
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from benchmarks import machine
from benchmarks.spec import GB, Model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHARD_BYTES = 5 * GB  # safetensors maps a file privately, which the kernel refuses for one bigger than RAM.


def smollm(small: bool) -> Model:
    return from_hub(f"HuggingFaceTB/SmolLM2-{'135M' if small else '1.7B'}-Instruct", "LlamaForCausalLM")


def granite() -> Model:
    return from_hub(GRANITE, "GraniteMoeForCausalLM")


def from_hub(name: str, class_name: str) -> Model:
    from huggingface_hub import snapshot_download

    files = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    return Model(Path(snapshot_download(name, allow_patterns=files)), "transformers", class_name)


def chat_tokens(model: Model, *turns: str) -> list[int]:
    """A user's message, and the answer if one is given, as the model reads them."""
    from transformers import AutoTokenizer

    messages = [{"role": role, "content": turn} for role, turn in zip(("user", "assistant"), turns, strict=False)]
    tokenizer = AutoTokenizer.from_pretrained(model.folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=len(turns) == 1, return_dict=False)


def random_qwen_moe(directory: Path, layers: int, small: bool) -> Model:
    """Layers have the shape of Qwen3-30B-A3B's, 1.25 GB each; `small` makes them an eighth as wide."""
    scale = 1 if small else 8
    return random_model(
        directory / f"qwen3-moe-{layers}x{256 * scale}",
        "transformers",
        "Qwen3MoeForCausalLM",
        # With embeddings as small as the other weights, all tokens would soon look alike and share their experts.
        untiled={"mlp.gate.weight": 0.02, "embed_tokens.weight": 1.0},
        num_hidden_layers=layers,
        hidden_size=256 * scale,
        moe_intermediate_size=96 * scale,
        num_experts=128,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_attention_heads=4 * scale,
        num_key_value_heads=4,
        head_dim=128,
        vocab_size=18992 * scale,
    )


def random_llama(directory: Path, layers: int, small: bool) -> Model:
    """Layers have the shape of Llama 3 8B's, 436 MB each; `small` makes them an eighth as wide."""
    heads = 4 if small else 32
    return random_model(
        directory / f"llama-{layers}x{128 * heads}",
        "transformers",
        "LlamaForCausalLM",
        num_hidden_layers=layers,
        hidden_size=128 * heads,
        intermediate_size=448 * heads,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        vocab_size=1000 * heads,
    )


def narrow_llama(directory: Path, layers: int, sharded: bool = False) -> Model:
    """Each layer has seven matrices that are just big enough to be streamed, and a file of its own if `sharded`."""
    width = 192
    return random_model(
        directory / f"llama-{layers}x{width}{'-sharded' * sharded}",
        "transformers",
        "LlamaForCausalLM",
        shard_bytes=2 * (7 * width + 2) * width if sharded else SHARD_BYTES,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=width,
        num_attention_heads=3,
        vocab_size=width,
    )


def random_flux(directory: Path, heads: int = 24, double: int = 19, single: int = 38) -> Model:
    """The defaults are those of FLUX.1."""
    return random_model(
        directory / f"flux-{double}+{single}x{128 * heads}",
        "diffusers",
        "FluxTransformer2DModel",
        num_attention_heads=heads,
        num_layers=double,
        num_single_layers=single,
    )


def random_wan(directory: Path, heads: int = 40, layers: int = 40, ffn: int = 13824) -> Model:
    """The defaults are those of Wan 2.1 14B."""
    return random_model(
        directory / f"wan-{layers}x{128 * heads}",
        "diffusers",
        "WanTransformer3DModel",
        num_attention_heads=heads,
        num_layers=layers,
        ffn_dim=ffn,
    )


def random_model(
    folder: Path,
    library: str,
    class_name: str,
    untiled: dict[str, float] | None = None,
    shard_bytes: int = SHARD_BYTES,
    **config: object,
) -> Model:
    """A checkpoint of the class with random weights. One that is already in `folder` is used as it is.

    `untiled` gives a standard deviation by the end of a name, for weights that get fresh random values.
    """
    model = Model(folder, library, class_name)
    if folder.exists():
        return model
    cls = model.import_class()
    with creating(folder) as draft, torch.device("meta"):
        if library == "transformers":
            empty, stem = cls(cls.config_class(architectures=[class_name], dtype="bfloat16", **config)), "model"
            empty.config.save_pretrained(draft)
        else:
            empty, stem = cls(**config), "diffusion_pytorch_model"
            empty.save_config(draft)
        _write_shards(draft, stem, dict(_as_published(empty.bfloat16().state_dict())), untiled or {}, shard_bytes)
    return model


def _as_published(state: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """transformers fuses experts in memory, but their files hold them apart."""
    for name, tensor in state.items():
        parent, _, last = name.rpartition(".")
        if parent.endswith(".experts"):
            parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            for number, expert in enumerate(tensor):
                for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                    yield f"{parent}.{number}.{part}.weight", matrix
        else:
            yield name, tensor


@contextmanager
def creating(folder: Path) -> Iterator[Path]:
    """Yields a folder that gets its name only when complete, so that an interrupted one is never reused."""
    print(f"writing {folder}", file=sys.stderr, flush=True)
    draft = folder.with_name(folder.name + ".partial")
    draft.mkdir(exist_ok=True)
    try:
        yield draft
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class Noise:
    """An endless supply of weights: one random block of bytes, over and over. The default is of bf16 values."""

    LENGTH = 8_388_617  # Odd, so that tensors, whose sizes are round, all start at different places in it.

    def __init__(self, block: np.ndarray | None = None) -> None:
        self.generator = torch.Generator().manual_seed(0)
        if block is None:
            values = 0.02 * torch.randn(self.LENGTH, generator=self.generator, device="cpu")
            block = values.bfloat16().view(torch.uint8).numpy()
        self._block, self._position = block, 0

    def write(self, file: BinaryIO, nbytes: int) -> None:
        while nbytes:
            piece = self._block[self._position : self._position + nbytes]
            file.write(piece)
            nbytes -= len(piece)
            self._position = (self._position + len(piece)) % len(self._block)


def _write_shards(
    folder: Path, stem: str, tensors: dict[str, torch.Tensor], untiled: dict[str, float], shard_bytes: int
) -> None:
    shards: list[dict[str, torch.Tensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if (size := size + tensor.nbytes) > shard_bytes:
            shards.append({})
            size = tensor.nbytes
        shards[-1][name] = tensor
    noise, weight_map = Noise(), {}
    for number, shard in enumerate(shards, 1):
        path = folder / f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        _write_safetensors(path, dict(sorted(shard.items())), noise, untiled)  # In the order that safetensors writes.
        weight_map |= dict.fromkeys(shard, path.name)
    index = {"metadata": {"total_size": sum(each.nbytes for each in tensors.values())}, "weight_map": weight_map}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))


def _write_safetensors(path: Path, tensors: dict[str, torch.Tensor], noise: Noise, untiled: dict[str, float]) -> None:
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for name, tensor in tensors.items():
            if tensor.ndim == 1 and name.endswith("weight"):  # The gain of a norm.
                file.write(torch.ones_like(tensor, device="cpu").view(torch.uint8).numpy())
            elif deviation := next((value for end, value in untiled.items() if name.endswith(end)), None):
                for rows in tensor.split(4096):
                    values = torch.randn(rows.shape, generator=noise.generator, device="cpu") * deviation
                    file.write(values.bfloat16().view(torch.uint8).numpy())
            else:
                noise.write(file, tensor.nbytes)
    machine.drop_cache([path])
