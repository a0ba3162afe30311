"""Tiny models and files, under the names that the docs use. A hub name is a folder in the working directory."""

import shutil
from pathlib import Path

import diffusers
import gguf
import torch
import transformers
from cli.test_cli import PLAIN_TEMPLATE, letter_tokenizer, tiny_model
from gguf_files.edit import edited
from helpers import Net, save
from integrations.test_formats import WAN_NAMES
from quantization.test_packed import scaled_state, write_gguf
from tiny_pipelines import tokenizer

WIDTH = 128
"""Enough for a matrix in float32 to be streamed."""


def chat_model(path, kind=transformers.LlamaForCausalLM, **config):
    model = tiny_model(kind, vocab_size=len(letter_tokenizer()), hidden_size=WIDTH, intermediate_size=WIDTH, **config)
    model.generation_config.max_new_tokens = 8
    model.save_pretrained(path)
    letter_tokenizer(PLAIN_TEMPLATE).save_pretrained(path)


def mixture(path):
    chat_model(path, transformers.Qwen3MoeForCausalLM, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64)


def wan_transformer():
    sizes = {"attention_head_dim": WIDTH // 2, "text_dim": WIDTH, "ffn_dim": WIDTH, "freq_dim": 32}
    return diffusers.WanTransformer3DModel(num_attention_heads=2, num_layers=4, **sizes)


def umt5():
    sizes = {"d_model": WIDTH, "d_ff": WIDTH, "num_layers": 1, "num_heads": 2}
    return transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=8, **sizes))


def wan(path):
    """Its VAE claims to shrink a video so much that the pipeline's default size is a few latent pixels."""
    shrinking = {"scale_factor_spatial": 120, "scale_factor_temporal": 16}
    vae = diffusers.AutoencoderKLWan(
        base_dim=4, dim_mult=[1, 1], num_res_blocks=1, temperal_downsample=[False], **shrinking
    )
    parts = {"text_encoder": umt5(), "vae": vae, "transformer": wan_transformer()}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    diffusers.WanPipeline(tokenizer=tokenizer(), scheduler=scheduler, **parts).save_pretrained(path)


def wan_in_fp8(path):
    state = {}
    for key, value in wan_transformer().state_dict().items():
        for ours, theirs in WAN_NAMES.items():
            key = key.replace(ours, theirs)
        state[f"model.diffusion_model.{key}"] = value
    save(scaled_state(state, "scale_weight")[0], path)


def umt5_in_gguf(path):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 1)
    state = {name: value for key, value in umt5().state_dict().items() if (name := names.get_name(key, (".weight",)))}
    write_gguf(path, state, arch="t5encoder")


def mixture_in_gguf(path):
    tokenizer = {"ggml.model": "llama", "ggml.tokens": ["<unk>", *"▁abcdefghijklmnopqrstuvwxyz.,?!"]}
    tokenizer["chat_template"] = "{{ messages[0].content }}"
    edited("qwen3_moe", path / "Qwen3-30B-A3B-Q4_K_M.gguf", {f"tokenizer.{key}": tokenizer[key] for key in tokenizer})


def ddpm(path):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = diffusers.UNet2DModel(sample_size=4, layers_per_block=1, norm_num_groups=4, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(path)


def text(content):
    return lambda path: path.write_text(content)


BUILDERS = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": chat_model,
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda path: chat_model(path, num_hidden_layers=1),
    "MODEL": chat_model,
    "my-model": chat_model,
    "Qwen/Qwen3-30B-A3B": mixture,
    "unsloth/Qwen3-30B-A3B-GGUF": mixture_in_gguf,
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": wan,
    "wan-fp8.safetensors": wan_in_fp8,
    "umt5-Q8_0.gguf": umt5_in_gguf,
    "google/ddpm-cifar10-32": ddpm,
    "weights.safetensors": lambda path: save(Net(), path),
    "questions.txt": text("What is the capital of France?\nWhy is the sky blue?\n"),
    "train.py": text("import torch\nprint(torch.ones(1).cuda())\n"),
    "examples": lambda path: shutil.copytree(Path(__file__).parents[1] / "examples", path),
}


def build_all(folder):
    for name, build in BUILDERS.items():
        torch.manual_seed(0)
        build(folder / name)
    return folder
