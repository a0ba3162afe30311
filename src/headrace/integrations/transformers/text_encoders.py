"""The names that ComfyUI and Wan's own code give to the tensors of text encoders."""

import re
from collections.abc import Mapping
from typing import Any

from torch import nn

_WAN_UMT5 = {
    r"token_embedding\.": "shared.",
    r"norm\.": "encoder.final_layer_norm.",
    r"blocks\.(\d+)\.norm1\.": r"encoder.block.\1.layer.0.layer_norm.",
    r"blocks\.(\d+)\.attn\.": r"encoder.block.\1.layer.0.SelfAttention.",
    r"blocks\.(\d+)\.pos_embedding\.embedding\.": r"encoder.block.\1.layer.0.SelfAttention.relative_attention_bias.",
    r"blocks\.(\d+)\.norm2\.": r"encoder.block.\1.layer.1.layer_norm.",
    r"blocks\.(\d+)\.ffn\.gate\.0\.": r"encoder.block.\1.layer.1.DenseReluDense.wi_0.",
    r"blocks\.(\d+)\.ffn\.fc1\.": r"encoder.block.\1.layer.1.DenseReluDense.wi_1.",
    r"blocks\.(\d+)\.ffn\.fc2\.": r"encoder.block.\1.layer.1.DenseReluDense.wo.",
}
_COMFY_VISION_LANGUAGE = [
    (r"model\.", "model.language_model."),
    (r"vision_model\.", "model.vision_tower."),
    (r"vision_model\.", "model.vision_tower.vision_model."),  # Before transformers flattened SigLIP.
    (r"(multi_modal_projector|visual)\.", r"model.\1."),
]
"""ComfyUI keeps the language model, the vision tower and the projector side by side, as in its Gemma 3."""


def renamed(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Each tensor under the name that `model` has for it, or else under the name it came with."""
    own = model.state_dict().keys()
    rules = [*_WAN_UMT5.items(), *_COMFY_VISION_LANGUAGE]

    def name_in_model(name: str) -> str:
        candidates = (re.sub(f"^{theirs}", ours, name) for theirs, ours in rules)
        return name if name in own else next((candidate for candidate in candidates if candidate in own), name)

    return {name_in_model(name): tensor for name, tensor in state.items()}
