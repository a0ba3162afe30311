"""A file's rotary embedding, as the `rope_parameters` of a config."""

import math
from typing import Any

import torch

from headrace.errors import CheckpointError
from headrace.integrations.transformers.llama_cpp.header import PASS_CONFIG, Header

_YARN = {
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_NEVER = 1e20
"""A frequency that is divided by more than this does not rotate."""


def parameters(header: Header) -> dict[str, Any]:
    theta = header.get("rope.freq_base", 10000.0)
    found = {"rope_type": "default", "rope_theta": theta} | _scaling(header, theta)
    is_latent = header.get("attention.kv_lora_rank")  # There the rotary part is a head of its own.
    if not is_latent and (rotary := header.get("rope.dimension_count", math.inf)) < header.head_dim:
        share = rotary / header.head_dim  # The model multiplies it back, and rounds down.
        found["partial_rotary_factor"] = share if int(share * header.head_dim) == rotary else math.nextafter(share, 1)
    return found


def by_layer_type(header: Header, local_theta: float | None = 10000.0) -> dict[str, Any]:
    """Layers with a sliding window are not scaled. None stands for the other layers' base."""
    full = parameters(header)
    theta = header.get("rope.freq_base_swa", local_theta or full["rope_theta"])
    return {"full_attention": full, "sliding_attention": {"rope_type": "default", "rope_theta": theta}}


def with_mscale(header: Header, times: float = 1.0) -> dict[str, Any]:
    """DeepSeek's and Mistral's YaRN scales all of attention. Files have one number for that, divided by `times`."""
    mscale = header.get("rope.scaling.yarn_log_multiplier")
    return parameters(header) | dict.fromkeys(
        ("mscale", "mscale_all_dim") if mscale else (), round((mscale or 0) * times, 6)
    )


def _scaling(header: Header, theta: float) -> dict[str, Any]:
    factor = header.get("rope.scaling.factor") or header.get("rope.scale_linear") or 1.0
    kind = header.get("rope.scaling.type", "linear")
    length = header.get("rope.scaling.original_context_length") or header.get("context_length")
    if header.has("rope_factors_long.weight"):
        lists = {f"{size}_factor": header.tensors[f"rope_factors_{size}.weight"].tolist() for size in ("short", "long")}
        scales = {
            "attention_factor": header.get("rope.scaling.attn_factor", 1.0),
            "factor": header["context_length"] / length,
        }
        return {"rope_type": "longrope", "original_max_position_embeddings": length, **lists, **scales}
    is_scaled = kind != "none" and factor != 1
    if header.has("rope_freqs.weight"):
        if not is_scaled and (found := _from_divisors(header.tensors["rope_freqs.weight"].clone(), theta)):
            return found
    elif not is_scaled:
        return {}
    elif kind == "linear":
        return {"rope_type": "linear", "factor": factor}
    elif kind == "yarn":
        given = {name: value for name, key in _YARN.items() if (value := header.get(f"rope.scaling.{key}")) is not None}
        return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": length, **given}
    raise CheckpointError(f"{header.where}: its scaling of positions cannot be told to transformers. {PASS_CONFIG}")


def _from_divisors(divisors: torch.Tensor, theta: float) -> dict[str, Any]:
    """Llama 3's and Gemma 4's files have a divisor for each frequency. This finds settings that give them."""
    factor = round(divisors.max().item(), 4)
    if divisors.min() == divisors.max():
        return {"rope_type": "linear", "factor": factor}
    rotary = int((divisors < _NEVER).sum())
    if (divisors[:rotary] == 1).all():
        return {"rope_type": "proportional", "partial_rotary_factor": rotary / len(divisors)}
    turns = theta ** -(torch.arange(len(divisors), device=divisors.device) / len(divisors)) / (2 * math.pi)
    for low, high in ((1.0, 4.0), (1.0, 1.0)):  # Llama 3's, and Llama 4's.
        for length in (2**power for power in range(4, 21)):
            unscaled = ((length * turns - low) / (high - low)).clamp(0, 1)
            if torch.allclose(1 / divisors, unscaled + (1 - unscaled) / factor, rtol=1e-4):
                bounds = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": length}
                return {"rope_type": "llama3", "factor": factor, **bounds}
    return {}
