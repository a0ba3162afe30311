"""Makes the files in this folder: tiny random models through llama.cpp's own converter.

    python tests/gguf_files/make.py LLAMA_CPP_FOLDER [--out FOLDER] [--wide] [NAME ...]

`--wide` makes models that are large enough to be streamed, in Q8_0. Either way the files hold the weights exactly.
"""

import argparse
import json
import sys
import tempfile
import zlib
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

IDS = torch.tensor([[1, 5, 9, 20, 7, 3, 30, 11, 5, 17]])
VOCABULARY = 32
NARROW, WIDE = 4, 64
ROPE = {"rope_type": "default", "rope_theta": 300.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_MAY_BE_NONE = ("q_lora_rank", "sliding_window")
_PUBLISHED_AS = {"PhimoeForCausalLM": "PhiMoEForCausalLM", "UMT5EncoderModel": "T5EncoderModel"}


def cases(unit):
    """By name: the model's type, its config, and the converter's options. Every width is a multiple of `unit`."""
    head, pairs = 2 * unit, unit
    narrow = {"head_dim": unit}  # Where the width of a head can only be the model's over the number of heads.
    experts = {"num_experts_per_tok": 2, "num_local_experts": 4}
    qwen = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": unit, "norm_topk_prob": True}
    shared = {"shared_expert_intermediate_size": 2 * unit}
    routed = {"num_experts_per_tok": 2, "n_routed_experts": 8, "moe_intermediate_size": unit, "n_shared_experts": 2}
    routed |= {"first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "n_group": 2, "topk_group": 1}
    latent = {"kv_lora_rank": 2 * unit, "q_lora_rank": 3 * unit, "qk_nope_head_dim": unit, "qk_rope_head_dim": head}
    latent |= {"v_head_dim": 3 * unit, "num_key_value_heads": 4, "head_dim": None}
    mscale = {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}}
    half = {"rope_parameters": ROPE | {"partial_rotary_factor": 0.5}}
    delta = {"linear_key_head_dim": unit, "linear_value_head_dim": head, "linear_conv_kernel_dim": 3}
    delta |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, **half}
    delta |= {"layer_types": ["linear_attention", "full_attention"]}
    sections = {"mrope_section": [pairs // 2, pairs // 4, pairs // 4]}
    granite = {"attention_multiplier": 0.3, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, **narrow}
    granite |= {"logits_scaling": 2.0}
    mamba = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": unit, "mamba_d_conv": 3, "mamba_expand": 16}
    nemotron = {"mamba_num_heads": 4, "mamba_head_dim": 16 * unit, "n_groups": 2, "ssm_state_size": unit}
    nemotron |= {"layer_norm_epsilon": 1e-3, "num_hidden_layers": None, "rope_parameters": None}
    window = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
    gemma = {"sliding_window": 4, "query_pre_attn_scalar": head, "tie_word_embeddings": True}
    local = {"sliding_attention": ROPE | {"rope_theta": 50.0}}
    linear = {"rope_parameters": local | {"full_attention": ROPE | {"rope_type": "linear", "factor": 8.0}}}
    proportional = ROPE | {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    gemma4 = {"rope_parameters": local | {"full_attention": proportional}, "global_head_dim": 2 * head, **window}
    gemma4 |= {"final_logit_softcapping": 9.0, "vocab_size_per_layer_input": VOCABULARY, "tie_word_embeddings": True}
    per_layer = {"num_hidden_layers": 4, "layer_types": window["layer_types"] * 2, "num_kv_shared_layers": 2}
    per_layer |= {"hidden_size_per_layer_input": unit}
    factors = {"short_factor": [1.5] * (pairs // 2), "long_factor": [2.0 + at for at in range(pairs // 2)]}
    longrope = ROPE | {"rope_type": "longrope", "original_max_position_embeddings": 8, **factors}
    phi = {"rope_parameters": longrope, "original_max_position_embeddings": 8, **narrow}
    convolutions = {"layer_types": ["conv", "full_attention"], "norm_eps": 1e-3, "conv_L_cache": 4, **narrow}
    t5 = {"d_model": 4 * unit, "d_kv": head, "d_ff": 3 * unit, "num_layers": 2, "num_heads": 4}
    t5 |= {"decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu", "relative_attention_num_buckets": 8}
    return {
        "llama": ("llama", {"rope_parameters": LLAMA_3, "tie_word_embeddings": True}),
        "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}),
        "llama-fused": ("llama", {"attention_bias": True}, {"fuse_qkv": True}),
        "mistral": ("mistral", {"sliding_window": None}),
        "mixtral": ("mixtral", experts),
        "ministral3": (
            "ministral3",
            {
                "rope_parameters": mscale["rope_parameters"]
                | {"llama_4_scaling_beta": 0.2}
                | {"original_max_position_embeddings": 4}
            },
        ),
        "llama4": (
            "llama4_text",
            experts | {"num_hidden_layers": 4, "interleave_moe_layer_step": 2, "intermediate_size_mlp": unit},
        ),
        "smollm3": ("smollm3", {"num_hidden_layers": 4, **narrow}),
        "arcee": ("arcee", {}),
        "qwen2": ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4.0, "attention_factor": 1.3}, **narrow}),
        "qwen2_moe": ("qwen2_moe", qwen | shared | narrow | {"norm_topk_prob": False}),
        "qwen3": ("qwen3", {"rope_parameters": ROPE | {"rope_type": "linear", "factor": 2.0}}),
        "qwen3_moe": ("qwen3_moe", qwen),
        "qwen3_next": ("qwen3_next", qwen | shared | delta, {"no_mtp": True}),
        "qwen3_5": ("qwen3_5_text", delta, {"no_mtp": True}),
        "qwen3_5_moe": ("qwen3_5_moe_text", qwen | shared | delta | {"norm_topk_prob": None}, {"no_mtp": True}),
        "qwen2_5_vl": (
            "qwen2_5_vl",
            {"num_attention_heads": 2, "num_key_value_heads": 1, "rope_parameters": ROPE | sections},
        ),
        "qwen3_vl": ("qwen3_vl", {"rope_parameters": ROPE | sections}),
        "qwen3_vl_moe": ("qwen3_vl_moe", qwen | {"rope_parameters": ROPE | sections}),
        "gpt_oss": ("gpt_oss", experts | window | {"rope_parameters": YARN | {"truncate": False}}),
        "gemma": ("gemma", {"tie_word_embeddings": True, "rope_parameters": None}),
        "gemma2": (
            "gemma2",
            gemma | {"attn_logit_softcapping": 5.0, "final_logit_softcapping": 9.0, "rope_parameters": None},
        ),
        "gemma3": ("gemma3_text", gemma | linear | {"num_hidden_layers": 6}),
        "gemma3n": (
            "gemma3n_text",
            gemma4
            | per_layer
            | {
                "rope_parameters": local | {"full_attention": ROPE},
                "global_head_dim": None,
                "laurel_rank": unit,
                "activation_sparsity_pattern": [0.95, 0.5, 0.0, 0.0],
            },
        ),
        "gemma4": ("gemma4_text", gemma4 | per_layer | {"use_double_wide_mlp": True}),
        "gemma4-moe": (
            "gemma4_text",
            gemma4
            | {
                "hidden_size_per_layer_input": 0,
                "attention_k_eq_v": True,
                "num_global_key_value_heads": 1,
                "enable_moe_block": True,
                "num_experts": 4,
                "top_k_experts": 2,
                "moe_intermediate_size": unit,
            },
        ),
        "glm4": ("glm4", half),
        "glm4_moe": ("glm4_moe", routed | half | {"use_qk_norm": True, "attention_bias": True}),
        "glm4_moe_lite": ("glm4_moe_lite", routed | latent),
        "deepseek_v2": ("deepseek_v2", routed | latent | mscale | {"topk_method": "group_limited_greedy"}),
        "deepseek_v2-lite": ("deepseek_v2", routed | latent | {"q_lora_rank": None, "n_group": 1}),
        "deepseek_v3": ("deepseek_v3", routed | latent | mscale),
        "dots1": ("dots1", routed | narrow | {"n_group": 1, "norm_topk_prob": True}),
        "minimax_m2": ("minimax_m2", experts | half | {"rotary_dim": unit}),
        "granite": ("granite", granite),
        "granitemoe": ("granitemoe", granite | experts | {"tie_word_embeddings": True}),
        "granitemoeshared": ("granitemoeshared", granite | experts | {"shared_intermediate_size": unit}),
        "granitemoehybrid": (
            "granitemoehybrid",
            granite | experts | mamba | {"shared_intermediate_size": unit, "layer_types": ["mamba", "attention"]},
        ),
        "granitemoehybrid-dense": (
            "granitemoehybrid",
            granite
            | mamba
            | {
                "num_local_experts": 0,
                "num_experts_per_tok": 0,
                "shared_intermediate_size": 3 * unit,
                "layer_types": ["mamba", "attention"],
            },
        ),
        "nemotron_h": ("nemotron_h", nemotron | {"hybrid_override_pattern": "M-*"}),
        "nemotron_h-moe": (
            "nemotron_h",
            nemotron
            | routed
            | {
                "hybrid_override_pattern": "ME*",
                "moe_shared_expert_intermediate_size": 2 * unit,
                "moe_latent_size": 2 * unit,
            },
        ),
        "phi": (
            "phi",
            {
                "intermediate_size": 16 * unit,
                "num_key_value_heads": 4,
                "layer_norm_eps": 1e-3,
                "rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5},
                **narrow,
            },
        ),
        "phi3": ("phi3", phi | {"sliding_window": 6}),
        "phimoe": (
            "phimoe",
            experts | narrow | {"attention_bias": True, "lm_head_bias": True, "original_max_position_embeddings": 256},
        ),
        "olmo": ("olmo", narrow | {"clip_qkv": 0.8, "rms_norm_eps": None}),
        "olmo2": ("olmo2", narrow),
        "olmo3": ("olmo3", narrow | window | {"rope_parameters": {"full_attention": YARN, "sliding_attention": ROPE}}),
        "olmoe": ("olmoe", narrow | {"num_experts": 4, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5}),
        "seed_oss": ("seed_oss", {}),
        "ernie4_5": ("ernie4_5", {}),
        "exaone4": ("exaone4", narrow | window),
        "cohere": ("cohere", narrow | {"logit_scale": 0.5, "layer_norm_eps": 1e-3, "tie_word_embeddings": True}),
        "cohere2": (
            "cohere2",
            narrow | {"num_hidden_layers": 4, "sliding_window": 4, "rotary_pct": 1.0, "tie_word_embeddings": True},
        ),
        "starcoder2": ("starcoder2", narrow | {"norm_epsilon": 1e-3}),
        "lfm2": ("lfm2", convolutions | {"block_auto_adjust_ff_dim": False}),
        "lfm2_moe": ("lfm2_moe", convolutions | qwen | {"num_dense_layers": 1, "tie_word_embeddings": True}),
        "gpt2": ("gpt2", {"n_embd": 4 * unit, "n_head": 4, "n_layer": 2, "n_positions": 16, "n_ctx": 16}),
        "t5": ("t5", t5 | {"feed_forward_proj": "relu", "num_decoder_layers": 1}),
        "umt5": ("umt5", t5),
        "t5-encoder": ("t5", t5),
        "umt5-encoder": ("umt5", t5),
    }


def original(name, unit=NARROW):
    """A model with no norm or bias at its default, whose weights both bfloat16 and Q8_0 hold exactly."""
    model_type, settings, *_ = cases(unit)[name]
    if model_type not in ("gpt2", "t5", "umt5"):
        sizes = {"hidden_size": 4 * unit, "intermediate_size": 3 * unit, "head_dim": 2 * unit, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
        settings = sizes | {"rms_norm_eps": 1e-3, "rope_parameters": ROPE, "tie_word_embeddings": False} | settings
    settings = {key: value for key, value in settings.items() if value is not None or key in _MAY_BE_NONE}
    settings = json.loads(json.dumps(settings))  # A config changes the dicts that it is given.
    settings |= {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    auto = transformers.AutoModelForCausalLM
    if "_vl" in model_type:
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 4 * unit}
        settings = {"text_config": settings, "vision_config": vision | {"deepstack_visual_indexes": []}}
        auto = transformers.AutoModelForImageTextToText
    elif "t5" in model_type:
        auto = transformers.AutoModelForTextEncoding if "encoder" in name else transformers.AutoModelForSeq2SeqLM
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings)).eval()
    for key, value in model.state_dict().items():
        random = torch.Generator().manual_seed(zlib.crc32(key.encode()))  # The same under every version.
        if value.dim() > 1:
            scale = 2 ** -round(7 + (4 * unit).bit_length() / 2 - 0.6)
            value.copy_(torch.randint(-1, 2, value.shape, generator=random) * 127 * scale)
        else:
            value.copy_(torch.randint(4, 24, value.shape, generator=random) / (16 if "bias" not in key else 64))
    return model


def output_of(model, device="cpu"):
    ids = IDS.to(device)
    decodes = model.config.is_encoder_decoder and model.can_generate()
    with torch.no_grad():
        return model(ids, **({"decoder_input_ids": ids} if decodes else {}))[0]


def convert(model, path, wide, no_mtp=False, **options):
    import conversion
    import gguf

    with tempfile.TemporaryDirectory() as temporary:
        model.save_pretrained(folder := Path(temporary))
        if model.config.model_type == "qwen3_vl_moe":  # On the hub, its experts are transposed.
            state = load_file(file := folder / "model.safetensors")
            save_file(
                {key: value.mT.contiguous() if ".experts." in key else value for key, value in state.items()}, file
            )
        tokens = [f"t{number}" for number in range(VOCABULARY)]
        (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": tokens}, "added_tokens": []}))
        settings = json.loads((folder / "config.json").read_text())
        if "mamba" in str(settings):
            options["hparams"] = _as_published(settings)
        base = conversion.get_model_class(_PUBLISHED_AS.get(type(model).__name__, type(model).__name__))
        changes = {"model_arch": base.model_arch, "no_mtp": no_mtp}
        kind = gguf.LlamaFileType.MOSTLY_Q8_0 if wide else gguf.LlamaFileType.MOSTLY_BF16
        converter = type(base.__name__, (base,), changes)(
            folder, kind, path, eager=True, model_name=path.stem, **options
        )
        inner = getattr(converter, "impl", converter)
        inner.set_vocab = lambda: inner.gguf_writer.add_token_list(tokens)
        converter.write()


def _as_published(settings):
    """The converter knows hybrid models by the configs on the hub, which transformers saves in another form."""
    if "layers_block_type" in settings:
        letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
        pattern = "".join(letters[kind] for kind in settings.pop("layers_block_type"))
        settings |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        if "E" not in pattern:
            settings = {key: value for key, value in settings.items() if "expert" not in key}
    else:
        settings["layer_types"] = [
            "attention" if kind == "full_attention" else "mamba" for kind in settings["layer_types"]
        ]
    return settings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    parser.add_argument("--wide", action="store_true")
    arguments = parser.parse_intermixed_args()
    sys.path[:0] = [str(arguments.llama_cpp), str(arguments.llama_cpp / "gguf-py")]
    unit = WIDE if arguments.wide else NARROW
    arguments.out.mkdir(exist_ok=True)
    known = cases(unit)
    for name in arguments.names or known:
        convert(original(name, unit), arguments.out / f"{name}.gguf", arguments.wide, **dict(*known[name][2:]))


if __name__ == "__main__":
    main()
