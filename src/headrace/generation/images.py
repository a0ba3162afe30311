"""An image or a video from a diffusers pipeline. What a pipeline takes is read from its signature."""

import inspect
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from headrace.errors import HeadraceError, OptionError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".gif")
VIDEO_SUFFIXES = (".mp4", ".mov", ".mkv", ".gif")
FRAMES_PER_SECOND = 16  # Unless the pipeline has a rate of its own.

_PARAMETER_OF_FLAG = {"steps": "num_inference_steps", "frames": "num_frames"}
_RESULT_FIELDS = ("images", "frames", "videos", "video")


def open_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise OptionError(f"--image {path} cannot be read: {error}") from error


def check_suffix(path: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES + VIDEO_SUFFIXES, what: str = "output") -> None:
    if path.suffix.lower() not in suffixes:
        raise OptionError(f"-o {path}: the name of the {what} must end in one of {', '.join(dict.fromkeys(suffixes))}.")


class Job:
    """One call of a pipeline, checked before it starts. `flags` are named as on the command line."""

    def __init__(self, pipeline: Any, prompt: str | None, seed: int | None, flags: dict[str, Any]) -> None:
        self._pipeline, self._seed = pipeline, seed
        self._name = type(pipeline).__name__
        self._parameters = inspect.signature(pipeline.__call__).parameters
        self._arguments: dict[str, Any] = {}
        for flag, value in flags.items():
            self._add(_PARAMETER_OF_FLAG.get(flag, flag), value, f"--{flag}")
        if prompt is not None:
            self._add("prompt", prompt, "prompt")
        self._check_complete()
        self._is_video = "num_frames" in self._parameters or "video" in self._parameters
        self.default_suffix = ".mp4" if self._is_video else ".png"

    def _add(self, parameter: str, value: Any, spelling: str) -> None:
        if parameter not in self._parameters:
            raise OptionError(f"{self._name} takes no {spelling}. Leave it out.")
        self._arguments[parameter] = value

    def _check_complete(self) -> None:
        names = list(self._parameters)
        if "output_type" not in names or any(name.startswith("audio_") and name.endswith("_in_s") for name in names):
            raise OptionError(f"{self._name} makes neither images nor videos. Use it through headrace.from_pretrained.")
        for name, parameter in self._parameters.items():
            if name in self._arguments or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            required = parameter.default is parameter.empty
            if name == "prompt":
                raise OptionError(f"{self._name} needs a prompt: headrace run MODEL PROMPT")
            # Pipelines that transform an image give it a default of None all the same.
            if name == "image" and (required or names[0] == "image" or "strength" in names):
                raise OptionError(f"{self._name} needs an image to start from: add --image FILE.")
            if required:
                raise OptionError(f"{self._name} needs `{name}`. Use it through headrace.from_pretrained.")

    def check_output(self, path: Path) -> None:
        if not self._is_video:
            check_suffix(path, IMAGE_SUFFIXES, "image")
        elif self._arguments.get("num_frames") != 1:
            check_suffix(path, VIDEO_SUFFIXES, "video")

    def run(self) -> tuple[list[Image.Image], int]:
        """The frames, of which an image has one, and the number of steps taken."""
        import torch  # Not at the top: a bad path is refused without the wait for it.

        arguments = {**self._arguments, "output_type": "pil"}
        if self._seed is not None:
            generator = torch.manual_seed(self._seed)  # On the CPU, so that a seed gives the same noise everywhere.
            if "generator" in self._parameters:
                arguments["generator"] = generator
        try:
            result = self._pipeline(**arguments)
        except ValueError as error:  # How a pipeline refuses a size or a number of steps.
            raise OptionError(f"{self._name}: {error}") from error

        batch = next((result[field] for field in _RESULT_FIELDS if field in result), None)
        if batch is None:
            raise HeadraceError(f"{self._name} returned neither images nor videos.")
        steps = getattr(self._pipeline, "num_timesteps", None) or self._value("num_inference_steps") or 1
        return [batch[0]] if isinstance(batch[0], Image.Image) else list(batch[0]), steps

    def _value(self, name: str) -> Any:
        return self._arguments.get(name, self._parameters[name].default) if name in self._parameters else None

    def save(self, frames: list[Image.Image], path: Path) -> None:
        from diffusers.utils import export_to_gif, export_to_video

        rate = self._value("fps") or self._value("frame_rate") or FRAMES_PER_SECOND
        if len(frames) == 1 and path.suffix.lower() in IMAGE_SUFFIXES:
            frames[0].save(path)
        elif path.suffix.lower() == ".gif":
            export_to_gif(frames, str(path), fps=rate)
        else:
            export_to_video(frames, str(path.absolute()), fps=rate, macro_block_size=2)  # H.264 needs even sizes.
