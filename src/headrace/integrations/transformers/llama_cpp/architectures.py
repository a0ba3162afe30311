"""The architectures that are read. Each says only how it differs from `config.py`'s and `gguf`'s common tables."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from headrace.integrations.transformers.llama_cpp import layouts, rope
from headrace.integrations.transformers.llama_cpp.header import Header

Setting = Callable[[Header], Any]
_SOFTMAX = 1


@dataclass(frozen=True)
class Architecture:
    name: str
    """llama.cpp's, as in `general.architecture`."""
    model_type: str
    """transformers'."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the config: values, or functions of the file's header."""
    undo: Sequence[tuple[str, layouts.Undo]] = ()
    """Steps, in order, for the tensors whose name in the file matches, without its layer."""
    when: Setting = lambda header: True
    """Tells model types apart that have one name in llama.cpp. The first that fits is taken."""
    also: Sequence[str] = ()
    """Other model types, which `config=` may name, whose files are laid out in the same way."""


def key(name: str, *default: Any) -> Setting:
    return lambda header: header.get(name, *default) if default else header[name]


def has(kind: str) -> Setting:
    return lambda header: header.has(kind)


def columns(kind: str) -> Setting:
    return lambda header: header.columns(kind)


def layer_types(otherwise: str, **by_tensor: str) -> Callable[[Header], list[str]]:
    """Each layer's type, told by a tensor that only such layers have."""
    return lambda header: [
        next((name for kind, name in by_tensor.items() if header.has(f"{kind}.weight", layer)), otherwise)
        for layer in range(header.layers)
    ]


def _window_types(header: Header) -> list[str] | None:
    """None leaves the pattern to the model."""
    pattern = header.get("attention.sliding_window_pattern") if header.get("attention.sliding_window") else 1
    if isinstance(pattern, int):
        pattern = [(layer + 1) % pattern for layer in range(header.layers)]
    return pattern and ["sliding_attention" if slides else "full_attention" for slides in pattern[: header.layers]]


def _query_scalar(layers_of_27b: int) -> Setting:
    """Files do not say how Gemma scales its queries. The 27B models do it in another way, and are known by depth."""
    return lambda header: (
        header["embedding_length"] // header["attention.head_count"]
        if header.layers == layers_of_27b
        else header.head_dim
    )


def _sparsities(header: Header) -> list[float]:
    """The file has each share as a number of standard deviations."""
    return [round((1 + math.erf(cutoff / math.sqrt(2))) / 2, 6) for cutoff in header["activation_sparsity_scale"]]


def _per_head(name: str) -> Setting:
    return lambda header: header[name] // header["ssm.time_step_rank"]


def _latent_length(name: str) -> Setting:
    """Older files have no absorbed form of attention, and use the plain key."""
    return lambda header: header.get(f"attention.{name}_length_mla") or header[f"attention.{name}_length"]


def _phimoe_rope(header: Header) -> dict[str, Any]:
    found = rope.parameters(header)
    scale = found.get("attention_factor")
    return found | ({"short_mscale": scale, "long_mscale": scale} if scale else {})


def _qwen35_rope(header: Header) -> dict[str, Any]:
    sections = header.get("rope.dimension_sections", [11, 11, 10])[:3]
    return rope.parameters(header) | {"mrope_section": sections, "mrope_interleaved": True}


_HALVES = ((r"attn_q\.", layouts.query_halves), (r"attn_k\.", layouts.key_halves))
_DECAY = (("ssm_a$", layouts.logarithm),)
_NORMS_FROM_ZERO = ((r"(?!ssm_).*norm\.", layouts.minus_one),)
_EXPERTS_TRANSPOSED = ((r"ffn_\w+_exps\.weight", layouts.transposed),)
_TILED_VALUES = (
    (r"attn_qkv\.|ssm_conv1d\.", layouts.value_heads_after_keys),
    (r"attn_gate\.|ssm_(alpha|beta|dt)\.|ssm_a$", layouts.value_heads),
    (r"ssm_out\.", layouts.value_heads_in_columns),
)

_WINDOWS = {"layer_types": _window_types}
_NORMALIZED = {"norm_topk_prob": True}
_ROUTED = {
    "norm_topk_prob": key("expert_weights_norm", False),
    "routed_scaling_factor": key("expert_weights_scale", 1.0),
    "n_group": key("expert_group_count", 1),
    "topk_group": key("expert_group_used_count", 1),
}
_DEEP_EXPERTS = _ROUTED | {
    "first_k_dense_replace": key("leading_dense_block_count", 0),
    "n_shared_experts": key("expert_shared_count"),
}
_LATENT = _DEEP_EXPERTS | {
    "q_lora_rank": columns("attn_q_b.weight"),
    "kv_lora_rank": key("attention.kv_lora_rank"),
    "qk_rope_head_dim": key("rope.dimension_count"),
    "qk_nope_head_dim": lambda header: _latent_length("key")(header) - header["rope.dimension_count"],
    "v_head_dim": _latent_length("value"),
    "head_dim": key("rope.dimension_count"),
    "num_key_value_heads": key("attention.head_count"),
    "rope_parameters": lambda header: rope.with_mscale(header, 10),
}
_DELTA_NET = {
    "layer_types": layer_types("full_attention", ssm_out="linear_attention"),
    "linear_conv_kernel_dim": key("ssm.conv_kernel"),
    "linear_key_head_dim": key("ssm.state_size"),
    "linear_num_key_heads": key("ssm.group_count"),
    "linear_num_value_heads": key("ssm.time_step_rank"),
    "linear_value_head_dim": _per_head("ssm.inner_size"),
}
_QWEN35 = _DELTA_NET | {"rope_parameters": _qwen35_rope}
_GRANITE = {
    "attention_multiplier": lambda header: header.get("attention.scale") or header.head_dim**-0.5,
    "embedding_multiplier": key("embedding_scale", 1.0),
    "residual_multiplier": key("residual_scale", 1.0),
    "logits_scaling": key("logit_scale", 1.0),
}
_GRANITE_SHARED = _GRANITE | {
    "shared_intermediate_size": lambda header: (
        header.columns("ffn_down_shexp.weight") or header.columns("ffn_down.weight")
    )
}
_GRANITE_HYBRID = _GRANITE_SHARED | {
    "layer_types": layer_types("attention", ssm_out="mamba"),
    "position_embedding_type": lambda header: "rope" if header.get("rope.scaling.finetuned", True) else "nope",
    "num_local_experts": key("expert_count", 0),
    "mamba_n_heads": key("ssm.time_step_rank"),
    "mamba_n_groups": key("ssm.group_count"),
    "mamba_d_state": key("ssm.state_size"),
    "mamba_d_conv": key("ssm.conv_kernel"),
    "mamba_expand": lambda header: header["ssm.inner_size"] // header["embedding_length"],
    "mamba_conv_bias": has("ssm_conv1d.bias"),
}
_NEMOTRON_H = {
    "hybrid_override_pattern": lambda header: "".join(
        layer_types("-", ssm_out="M", attn_output="*", ffn_gate_inp="E")(header)
    ),
    "mamba_num_heads": key("ssm.time_step_rank"),
    "mamba_head_dim": _per_head("ssm.inner_size"),
    "n_groups": key("ssm.group_count"),
    "ssm_state_size": key("ssm.state_size"),
    "conv_kernel": key("ssm.conv_kernel"),
}
_NEMOTRON_EXPERTS = _ROUTED | {
    "moe_shared_expert_intermediate_size": columns("ffn_down_shexp.weight"),
    "moe_latent_size": key("moe_latent_size", None),
}
_GEMMA_3 = _WINDOWS | {"rope_parameters": rope.by_layer_type}
_PER_LAYER_INPUTS = _GEMMA_3 | {
    "hidden_size_per_layer_input": key("embedding_length_per_layer_input", 0),
    "vocab_size_per_layer_input": lambda header: len(header.tensors.get("per_layer_token_embd.weight", ())),
    "num_kv_shared_layers": lambda header: int(header.get("attention.shared_kv_layers", 0)),
}
_GEMMA_3N = _PER_LAYER_INPUTS | {
    "intermediate_size": key("feed_forward_length"),
    "laurel_rank": columns("laurel_r.weight"),
    "altup_active_idx": key("altup.active_idx"),
    "activation_sparsity_pattern": _sparsities,
    "final_logit_softcapping": key("final_logit_softcapping", 30.0),
}
_GEMMA_4 = _PER_LAYER_INPUTS | {  # The first layer has a window, and the last has none.
    "intermediate_size": lambda header: header.each_layer("feed_forward_length")[0],
    "use_double_wide_mlp": lambda header: len(set(header.each_layer("feed_forward_length"))) > 1,
    "head_dim": key("attention.key_length_swa"),
    "global_head_dim": key("attention.key_length"),
    "num_key_value_heads": lambda header: header.each_layer("attention.head_count_kv")[0],
    "num_global_key_value_heads": lambda header: header.each_layer("attention.head_count_kv")[-1],
    "attention_k_eq_v": lambda header: any(
        header.has("attn_k.weight", layer) and not header.has("attn_v.weight", layer) for layer in range(header.layers)
    ),
    "enable_moe_block": has("ffn_gate_inp.weight"),
}
_LLAMA_4 = {
    "intermediate_size": key("expert_feed_forward_length"),
    "intermediate_size_mlp": key("feed_forward_length"),
    "moe_layers": lambda header: [at for at in range(header.layers) if header.has("ffn_gate_inp.weight", at)],
    "use_qk_norm": lambda header: header.get("expert_count") != 128,  # Files do not say. Maverick has none.
    "attention_chunk_size": lambda header: header.get("attention.sliding_window", 8192) or None,
}
_MINISTRAL_3 = {
    "rope_parameters": lambda header: (
        {"original_max_position_embeddings": header["context_length"]}
        | rope.with_mscale(header)
        | {"llama_4_scaling_beta": header.get("attention.temperature_scale", 0.0)}
    )
}
_PHI_3 = {
    "original_max_position_embeddings": lambda header: (
        header.get("rope.scaling.original_context_length") or header.get("context_length", 4096)
    )
}
_LFM_2 = {"layer_types": layer_types("conv", attn_output="full_attention"), "conv_L_cache": key("shortconv.l_cache")}
_GPT_2 = {
    "n_embd": key("embedding_length"),
    "n_head": key("attention.head_count"),
    "n_layer": key("block_count"),
    "n_positions": key("context_length"),
}
_T5 = {
    "d_model": key("embedding_length"),
    "d_kv": key("attention.key_length"),
    "d_ff": key("feed_forward_length"),
    "num_layers": key("block_count"),
    "num_decoder_layers": key("decoder_block_count", None),
    "num_heads": key("attention.head_count"),
    "relative_attention_num_buckets": key("attention.relative_buckets_count"),
    "feed_forward_proj": lambda header: "gated-gelu" if header.has("ffn_gate.weight") else "relu",
    "decoder_start_token_id": key("decoder_start_token_id", 0),
}


def _routes_as_deepseek_2(header: Header) -> bool:
    """Other models borrow its name, with routers and scales that transformers' class does not have."""
    others = ("expert_weights_norm", "attention.temperature_scale")
    return header.get("expert_gating_func", _SOFTMAX) == _SOFTMAX and not any(map(header.get, others))


def _routes_as_deepseek_3(header: Header) -> bool:
    return header.has("exp_probs_b.bias") and header.get("expert_gating_func") != _SOFTMAX


def _is_umt5(header: Header) -> bool:
    return header.has("attn_rel_b.weight", 1)


ARCHITECTURES = (
    Architecture("llama", "mixtral", {}, _HALVES, when=has("ffn_gate_inp.weight")),
    Architecture("llama", "llama", {}, _HALVES, also=("mistral", "ministral")),
    Architecture("mistral3", "ministral3", _MINISTRAL_3, _HALVES),
    Architecture("llama4", "llama4_text", _LLAMA_4, _EXPERTS_TRANSPOSED),
    Architecture("smollm3", "smollm3", {}, _HALVES),
    Architecture("arcee", "arcee", {}, _HALVES),
    Architecture("qwen2", "qwen2", also=("qwen2_vl_text", "qwen2_5_vl_text")),
    Architecture("qwen2moe", "qwen2_moe"),
    Architecture("qwen3", "qwen3", also=("qwen3_vl_text",)),
    Architecture("qwen3moe", "qwen3_moe", _NORMALIZED, also=("qwen3_vl_moe_text",)),
    # Without images, the three axes of Qwen-VL's positions are equal, and it computes as the plain model does.
    Architecture("qwen2vl", "qwen2"),
    Architecture("qwen3vl", "qwen3"),
    Architecture("qwen3vlmoe", "qwen3_moe", _NORMALIZED),
    Architecture("qwen3next", "qwen3_next", _DELTA_NET, _NORMS_FROM_ZERO + _DECAY),
    Architecture("qwen35", "qwen3_5_text", _QWEN35, _NORMS_FROM_ZERO + _DECAY + _TILED_VALUES),
    Architecture("qwen35moe", "qwen3_5_moe_text", _QWEN35, _NORMS_FROM_ZERO + _DECAY + _TILED_VALUES),
    Architecture(
        "gpt-oss",
        "gpt_oss",
        {"rope_parameters": lambda header: {"truncate": False} | rope.parameters(header)},
        ((r"ffn_gate_up_exps\.", layouts.interleaved), *_EXPERTS_TRANSPOSED),
    ),
    Architecture("gemma", "gemma", {}, _NORMS_FROM_ZERO),
    Architecture("gemma2", "gemma2", {"query_pre_attn_scalar": _query_scalar(46)}, _NORMS_FROM_ZERO),
    Architecture("gemma3", "gemma3_text", _GEMMA_3 | {"query_pre_attn_scalar": _query_scalar(62)}, _NORMS_FROM_ZERO),
    Architecture("gemma3n", "gemma3n_text", _GEMMA_3N),
    Architecture("gemma4", "gemma4_text", _GEMMA_4),
    # GLM-4V has the same name, and its heads in another order.
    Architecture("glm4", "glm4", when=lambda header: not header.get("rope.dimension_sections")),
    Architecture("glm4moe", "glm4_moe", _DEEP_EXPERTS | {"use_qk_norm": has("attn_q_norm.weight")}),
    Architecture("deepseek2", "deepseek_v3", _LATENT, when=_routes_as_deepseek_3, also=("glm4_moe_lite", "kimi_k2")),
    Architecture(
        "deepseek2",
        "deepseek_v2",
        _LATENT
        | {
            "topk_method": lambda header: (
                "group_limited_greedy" if header.get("expert_group_count", 1) > 1 else "greedy"
            )
        },
        when=_routes_as_deepseek_2,
    ),
    Architecture("dots1", "dots1", _DEEP_EXPERTS | _WINDOWS),
    Architecture("minimax-m2", "minimax_m2"),
    Architecture("granite", "granite", _GRANITE, _HALVES),
    Architecture("granitemoe", "granitemoeshared", _GRANITE_SHARED, _HALVES, when=has("ffn_down_shexp.weight")),
    Architecture("granitemoe", "granitemoe", _GRANITE, _HALVES),
    Architecture("granitehybrid", "granitemoehybrid", _GRANITE_HYBRID, _HALVES + _DECAY),
    Architecture("nemotron_h_moe", "nemotron_h", _NEMOTRON_H | _NEMOTRON_EXPERTS, _HALVES + _DECAY),
    Architecture("nemotron_h", "nemotron_h", _NEMOTRON_H, _HALVES + _DECAY),
    Architecture("phi2", "phi"),
    Architecture("phi3", "phi3", _PHI_3),
    Architecture("phimoe", "phimoe", {"rope_parameters": _phimoe_rope, "lm_head_bias": has("output.bias")}),
    Architecture("olmo", "olmo", {}, _HALVES),
    Architecture(
        "olmo2",
        "olmo3",
        _WINDOWS | {"rope_parameters": lambda header: rope.by_layer_type(header, None)},
        when=key("attention.sliding_window", None),
    ),
    Architecture("olmo2", "olmo2"),
    Architecture("olmoe", "olmoe"),
    Architecture("seed_oss", "seed_oss", {"attention_out_bias": has("attn_output.bias")}),
    Architecture("ernie4_5", "ernie4_5"),
    Architecture("exaone4", "exaone4", _WINDOWS | {"sliding_window": key("attention.sliding_window", None)}),
    Architecture("command-r", "cohere", {"logit_scale": key("logit_scale"), "use_qk_norm": has("attn_q_norm.weight")}),
    Architecture("cohere2", "cohere2", _WINDOWS | {"logit_scale": key("logit_scale")}),
    Architecture("starcoder2", "starcoder2"),
    Architecture("lfm2", "lfm2", _LFM_2 | {"block_auto_adjust_ff_dim": False}),
    Architecture("lfm2moe", "lfm2_moe", _LFM_2 | {"num_dense_layers": key("leading_dense_block_count")}),
    Architecture("gpt2", "gpt2", _GPT_2, ((r"(attn_(qkv|output)|ffn_(up|down))\.weight", layouts.transposed),)),
    Architecture("t5", "umt5", _T5 | {"architectures": ["UMT5ForConditionalGeneration"]}, when=_is_umt5),
    Architecture("t5", "t5", _T5 | {"architectures": ["T5ForConditionalGeneration"]}, also=("mt5",)),
    Architecture("t5encoder", "umt5", _T5 | {"architectures": ["UMT5EncoderModel"]}, when=_is_umt5),
    Architecture("t5encoder", "t5", _T5 | {"architectures": ["T5EncoderModel"]}),
)
