"""How fast a pipeline's frames and samples are meant to be played."""

from collections.abc import Callable
from typing import Any

import torch

PARAMETERS = ("frame_rate", "fps")
"""Where a pipeline is told the rate."""

_USUAL = 16
_BY_FAMILY = {
    "Allegro": 15,
    "AnimateDiff": 8,
    "CogVideoX": 8,
    "ConsisID": 8,
    "Cosmos2_5_Transfer": 30,
    "EasyAnimate": 8,
    "Helios": 24,
    "HunyuanVideoFramepack": 30,
    "Hunyuan": 24,
    "Kandinsky": 24,
    "Latte": 8,
    "Lucy": 24,
    "Mochi": 30,
    "Motif": 24,
    "SkyReels": 24,
    "WanAnimate": 30,
}
"""No config has the rate that a model was trained at. The first name that a pipeline's class starts with counts."""


def of_frames(pipeline: Any) -> int:
    if rate := getattr(pipeline, "fps", None):
        return rate
    family, denoiser = type(pipeline).__name__, getattr(pipeline, "transformer", None)
    if family.startswith("Wan") and pipeline.config.get("expand_timesteps"):  # Wan 2.2's 5B.
        return 24
    if family.startswith("CogVideoX") and denoiser is not None and denoiser.config.patch_size_t:  # Version 1.5.
        return 16
    return next((rate for name, rate in _BY_FAMILY.items() if family.startswith(name)), _USUAL)


def sounds(pipeline: Any, result: Any, note: Callable[[str], None]) -> list[tuple[Any, int]]:
    """The sound track of each video in the result, if they have any."""
    audio = next((result[name] for name in ("audio", "sound") if result.get(name) is not None), None)
    if audio is None:
        return []
    configs = [getattr(getattr(pipeline, name, None), "config", {}) for name in ("vocoder", "sound_tokenizer")]
    stated = [result.get("sampling_rate"), getattr(pipeline, "audio_sample_rate", None)]
    stated += [config.get(name) for config in configs for name in ("output_sampling_rate", "sampling_rate")]
    if not (rate := next(filter(None, stated), None)):
        note(f"{type(pipeline).__name__} does not tell the sampling rate of its sound, so the video is silent.")
        return []
    tracks = torch.as_tensor(audio).float().cpu()
    if tracks.dim() < 3:  # The first of two dimensions is the batch, but in Cosmos the channels.
        tracks = torch.atleast_2d(tracks).unsqueeze(0 if "sound" in result else 1)
    return [(track.numpy(), int(rate)) for track in tracks]
