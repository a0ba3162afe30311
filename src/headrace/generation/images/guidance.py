"""Which arguments guide a pipeline, and whether its model was distilled to need no guidance."""

import os
import re
from collections.abc import Mapping
from typing import Any

import diffusers

from headrace.integrations.diffusers.components import denoisers_of

_OFF_AT_ZERO = ("ZImage", "Krea2")
"""The families whose scale is the usual one less 1."""
_OTHER_PASSES_OFF = {
    "audio_guidance_scale": 1.0,
    "modality_scale": 1.0,
    "audio_modality_scale": 1.0,
    "stg_scale": 0.0,
    "audio_stg_scale": 0.0,
}
"""LTX-2 has three kinds of guidance, and each costs a pass."""

_MARKS = (
    r"(?<!de)(?<!de[-_])(?<!un)(?<!non[-_])distill|lightx2v|causvid"
    r"|(?<![a-z])(lcm|dmd)(?![a-z])|(?<![a-z\d])[1-8][-_ ]?steps?(?![a-z])"
)
_ADAPTER_MARKS = re.compile(_MARKS, re.IGNORECASE)
_MODEL_MARKS = re.compile(_MARKS + "|turbo|lightning", re.IGNORECASE)
"""An adapter with one of these two in its name may only draw cars or storms."""


def guiders(pipeline: Any) -> dict[str, Any]:
    return {
        name: part
        for name, part in pipeline.components.items()
        if isinstance(part, diffusers.BaseGuidance) and "guidance_scale" in part.config
    }


def is_an_input(pipeline: Any) -> bool | None:
    """Whether the denoiser is told the scale, in place of a second pass. None in families where none is."""
    config: Mapping[str, Any] = next((model.config for model in denoisers_of(pipeline).values()), {})
    return True if config.get("time_cond_proj_dim") else config.get("guidance_embeds")


def scale_for_none(pipeline: Any) -> float:
    return 0.0 if type(pipeline).__name__.startswith(_OFF_AT_ZERO) else 1.0


def other_passes_off(parameters: Mapping[str, Any]) -> dict[str, float]:
    """The arguments, apart from the scale, that it takes to be left with one pass a step."""
    return {name: value for name, value in _OTHER_PASSES_OFF.items() if name in parameters}


def sign_of_distillation(pipeline: Any) -> str | None:
    """What shows that guidance is trained into every denoiser, so that a second pass would burn the picture.

    Few configs say so, and most such models have exactly their teacher's. Then only a name tells.
    """
    if is_an_input(pipeline):
        return None
    if pipeline.config.get("is_distilled"):
        return "its config"
    if isinstance(getattr(pipeline, "scheduler", None), diffusers.LCMScheduler | diffusers.TCDScheduler):
        return f"its {type(pipeline.scheduler).__name__}"
    marks = [_mark(model) for model in denoisers_of(pipeline).values()]
    return marks[0] if marks and all(marks) else None


def _mark(denoiser: Any) -> str | None:
    source = denoiser.config.get("_name_or_path")
    if source and (found := _MODEL_MARKS.search(os.path.basename(os.path.abspath(source)))):
        return f'"{found[0]}" in its name'
    found = _ADAPTER_MARKS.search(" ".join(getattr(denoiser, "peft_config", ())))
    return f'"{found[0]}" in the name of an adapter' if found else None
