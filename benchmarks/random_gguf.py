"""GGUF files with random weights in the shapes of real models, written at the disk's speed. They have no tokenizer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from benchmarks.models import Noise, creating
from benchmarks.spec import Gguf

DEVIATION = 0.02
# With embeddings as small as the other weights, all tokens would soon look alike and share their experts.
EMBEDDING_DEVIATION = 8.0
POOL_BYTES = 4_000_000

# Where a block has its fp16 scale, and then its fp16 minimum, unless it has only a scale, at its start.
_SCALE_OFFSETS = {
    **dict.fromkeys([Type.Q4_1, Type.Q5_1, Type.Q4_K, Type.Q5_K], (0, 2)),
    **dict.fromkeys([Type.Q3_K, Type.Q6_K, Type.TQ1_0, Type.TQ2_0], (-2,)),
    Type.Q2_K: (-4, -2),
}


@dataclass(frozen=True)
class Shape:
    name: str
    architecture: str
    layers: int
    hidden: int
    inner: int  # Of the MLP, or of one expert.
    heads: int
    kv_heads: int
    vocabulary: int
    head_size: int = 128
    experts: int = 0
    experts_used: int = 0

    def small(self) -> "Shape":
        return replace(self, name=f"{self.name}-small", layers=2, vocabulary=4096)


LLAMA_8B = Shape("llama-8b", "llama", 32, 4096, 14336, 32, 8, 128256)
QWEN3_32B = Shape("qwen3-32b", "qwen3", 64, 5120, 25600, 64, 8, 151936)
QWEN3_30B_A3B = Shape("qwen3-30b-a3b", "qwen3moe", 48, 2048, 768, 32, 4, 151936, experts=128, experts_used=8)


def random_gguf(directory: Path, shape: Shape, quantization: str = "Q4_K_M") -> Gguf:
    """`quantization` is that mix, or one GGUF type for all matrices. A file that is already there is used as it is."""
    model = Gguf(directory / f"{shape.name}-{shape.layers}x{shape.hidden}-{quantization}")
    if not model.folder.exists():
        tensors = {
            f"{name}.weight": (size, _type_of(name, shape.layers, quantization)) for name, size in _tensors(shape)
        }
        with creating(model.folder) as draft:
            write(Gguf(draft).source, _describe(shape), tensors)
    return model


def packed_types() -> Iterator[str]:
    """Every packed type that the gguf package can decode."""
    for kind, (values, nbytes) in gguf.GGML_QUANT_SIZES.items():
        try:
            gguf.dequantize(np.zeros((1, nbytes), np.uint8), kind)
        except NotImplementedError:
            continue
        if values > 1:
            yield kind.name


def _tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, queries, keys = shape.hidden, shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    layer = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "attn_output": (hidden, queries)}
    layer |= {"attn_q": (queries, hidden), "attn_k": (keys, hidden), "attn_v": (keys, hidden)}
    if shape.architecture != "llama":
        layer |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (shape.head_size,))
    mlp = {"ffn_gate": (shape.inner, hidden), "ffn_up": (shape.inner, hidden), "ffn_down": (hidden, shape.inner)}
    if shape.experts:
        mlp = {f"{name}_exps": (shape.experts, *size) for name, size in mlp.items()}
        mlp["ffn_gate_inp"] = (shape.experts, hidden)
    yield "output", (shape.vocabulary, hidden)
    yield "output_norm", (hidden,)
    yield "token_embd", (shape.vocabulary, hidden)
    for index in range(shape.layers):  # In the order that llama.cpp's quantizer writes.
        yield from ((f"blk.{index}.{name}", size) for name, size in sorted((layer | mlp).items()))


def _type_of(name: str, layers: int, quantization: str) -> Type:
    if name.endswith(("norm", "ffn_gate_inp")):
        return Type.F32
    if quantization != "Q4_K_M":
        return Type[quantization]
    if name.endswith(("attn_v", "ffn_down", "ffn_down_exps")):
        # Six bits in the first and last eighths of the layers, and in every third layer between them.
        between = range(layers // 8, 7 * layers // 8)
        index = int(name.split(".")[1])
        return Type.Q4_K if index in between and index not in between[2::3] else Type.Q6_K
    return Type.Q6_K if name == "output" else Type.Q4_K


def write(path: Path, writer: gguf.GGUFWriter, tensors: dict[str, tuple[Sequence[int], Type]]) -> None:
    """Writes the metadata that `writer` has, and random tensors of these shapes and types. Norms' gains are ones."""
    sizes = {name: math.prod(gguf.quant_shape_to_byte_shape(*tensor)) for name, tensor in tensors.items()}
    for name, (size, kind) in tensors.items():
        writer.add_tensor_info(name, size, np.dtype(np.float32), sizes[name], kind)
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    noise = cache(lambda kind, deviation: Noise(random_blocks(kind, deviation)))
    with path.open("ab") as file:
        for name, (size, kind) in tensors.items():
            writer.write_padding(file, file.tell())
            if len(size) == 1 and kind == Type.F32 and not name.endswith("bias"):
                file.write(np.ones(size, np.float32))
            else:
                noise(kind, EMBEDDING_DEVIATION if name == "token_embd.weight" else DEVIATION).write(file, sizes[name])
        writer.write_padding(file, file.tell())


def _describe(shape: Shape) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(None, shape.architecture)
    writer.add_name(shape.name)
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.inner * (shape.experts_used or 1))
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("none")
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.inner)
    return writer


def random_blocks(kind: Type, deviation: float = DEVIATION) -> np.ndarray:
    """Blocks of random codes, with scales that give their values a mean of zero and about this deviation."""
    generator = np.random.default_rng(kind.value)
    values, nbytes = gguf.GGML_QUANT_SIZES[kind]
    count = POOL_BYTES // nbytes | 1  # Odd, so that tensors, whose sizes are round, start at different places.
    if values == 1:
        dtype = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}[kind]
        return torch.from_numpy(generator.normal(0, deviation, count)).to(dtype).view(torch.uint8).numpy()
    blocks = generator.integers(0, 256, (count, nbytes), np.uint8)

    def sample(*scales: float) -> np.ndarray:
        return gguf.dequantize(_with_scales(blocks[:4096], kind, np.array([scales])), kind)

    # The values are linear in the scale and in the minimum, so one ratio of the two centres them.
    scales = [1.0, -sample(1, 0).mean() / sample(0, 1).mean()] if len(_SCALE_OFFSETS.get(kind, ())) == 2 else [1.0]
    # Random signs centre the types that have no minimum.
    signs = generator.choice([-1, 1], (count, 1)) if len(scales) == 1 else 1
    return _with_scales(blocks, kind, signs * np.array([scales]) * deviation / sample(*scales).std()).reshape(-1)


def _with_scales(blocks: np.ndarray, kind: Type, scales: np.ndarray) -> np.ndarray:
    """`scales` has a column for each such field of a block, and a row for each block, or one for all."""
    blocks = blocks.copy()
    halves = scales.astype(np.float16).view(np.uint16)
    if kind == Type.MXFP4:  # A power of two.
        blocks[:, :1] = 127 + np.log2(abs(scales)).round()
    elif kind == Type.NVFP4:  # Four in fp8.
        blocks[:, :4] = torch.from_numpy(abs(scales)).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    elif kind == Type.IQ1_M:  # Spread over the top four bits of the last four words.
        words = blocks.view(np.uint16)[:, -4:]
        words[:] = words & 0x0FFF | (halves >> np.arange(0, 16, 4)) << 12 & 0xF000
    else:
        blocks.view(np.uint16)[:, [offset // 2 for offset in _SCALE_OFFSETS.get(kind, (0,))]] = halves
    return blocks
