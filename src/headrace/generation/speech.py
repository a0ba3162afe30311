"""Sound from a file, and the words in it from a speech model such as Whisper."""

import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from transformers import logging

from headrace.errors import OptionError
from headrace.generation.writer import generate, to_model

INPUTS = ("input_features", "input_values")
"""What a model that only listens calls its main input."""


def read_sound(path: Path, processor: Any) -> np.ndarray:
    """Any format that ffmpeg reads, as one channel at the rate that the model was trained on."""
    from imageio_ffmpeg import get_ffmpeg_exe  # type: ignore[import-untyped]

    if not hasattr(processor, "feature_extractor"):
        raise OptionError("This model takes no audio. Leave it out, or use a model that does.")
    source = ["-protocol_whitelist", "file", "-i", f"file:{path}"]  # A playlist could name addresses.
    target = ["-ac", "1", "-rematrix_maxval", "1", "-ar", str(processor.feature_extractor.sampling_rate), "-f", "f32le"]
    result = subprocess.run([get_ffmpeg_exe(), "-nostdin", "-v", "error", *source, *target, "-"], capture_output=True)
    if result.returncode or not result.stdout:
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OptionError(f"--audio {path} has no sound that can be read. {cause}")
    return np.frombuffer(result.stdout, "<f4").copy()


def transcribe(model: Any, processor: Any, sound: np.ndarray, settings: Mapping[str, Any]) -> list[int]:
    extractor = processor.feature_extractor
    # Whisper hears 30 seconds at a time, and would drop the rest. With timestamps, `generate` slides that window.
    is_long = len(sound) > getattr(extractor, "n_samples", len(sound))
    whole = {"truncation": False, "padding": "longest"} if is_long else {}
    inputs = extractor(
        sound, sampling_rate=extractor.sampling_rate, return_tensors="pt", return_attention_mask=True, **whole
    )
    sliding = {"return_timestamps": True} if is_long else {}
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # Whisper warns of its own config, which the user cannot mend.
    try:
        return generate(model, **to_model(inputs, model), **{**sliding, **settings})[0].tolist()
    finally:
        logging.set_verbosity(verbosity)
