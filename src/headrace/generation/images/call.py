"""Turns settings into the arguments of a pipeline's call, and its result into pictures."""

import copy
import difflib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from headrace.errors import HeadraceError, OptionError
from headrace.generation.images import Picture, Settings, guidance, makes_video, rates, sizes, tasks

_PARAMETERS = {
    "steps": ("num_inference_steps",),
    "width": ("width",),
    "height": ("height",),
    "frames": ("num_frames", "video_length"),
    "negative_prompt": ("negative_prompt",),
}
_SCALES = ("guidance_scale", "distilled_guidance_scale", "true_cfg_scale")
_OURS = ("prompt", "generator", "output_type", "return_dict", "callback_on_step_end")
_RESULT_FIELDS = ("images", "frames", "videos", "video")
_RECORDED = ("num_inference_steps", "width", "height", "num_frames", "guidance_scale", "true_cfg_scale", "strength")


class Call:
    """The arguments for a pipeline, checked before it starts. Errors name the command's flags."""

    def __init__(self, pipeline: Any, settings: Settings, has_prompt: bool, note: Callable[[str], None]) -> None:
        pipeline, self._arguments = tasks.for_images(pipeline, settings)
        self.pipeline, self._name = copy.copy(pipeline), type(pipeline).__name__  # The copy may get other guiders.
        self._parameters = tasks.parameters_of(pipeline)
        for name in self._arguments:
            if name in _OURS:
                raise OptionError(f"--set {name}: headrace sets that itself. Leave it out.")
            if name not in self._parameters:
                close = difflib.get_close_matches(name, self._parameters, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(self._parameters)}."
                raise OptionError(f"--set {name}: {self._name} has no such argument. {hint}")
        if has_prompt and "prompt" not in self._parameters:
            raise OptionError(f"{self._name} takes no prompt. Leave it out.")
        self._has_extras, self._note = bool(settings.extra), note
        settings = self._fit_to_image(settings)
        for setting, names in _PARAMETERS.items():
            if (value := getattr(settings, setting)) is not None:
                self._set(names, value, f"--{setting.replace('_', '-')}")
        if settings.guidance is not None:
            self._set_guidance(settings.guidance)
        elif not self._arguments.keys() & _SCALES:
            self._turn_guidance_off_if_distilled()
        self._complete_guidance()
        self._check_complete(has_prompt)
        self._check_steps()
        self._fps = self._set_rate(settings.fps)

    def _set(self, names: tuple[str, ...], value: Any, flag: str) -> None:
        name = next((name for name in names if name in self._parameters), None)
        if name is None:
            raise OptionError(f"{self._name} takes no {flag}. Leave it out.")
        if name in self._arguments:
            raise OptionError(f"Give either {flag} or --set {name}=, not both.")
        self._arguments[name] = value

    def _value(self, name: str) -> Any:
        value = self._arguments.get(name, self._parameters.get(name))
        return None if value is tasks.REQUIRED else value

    def _fit_to_image(self, settings: Settings) -> Settings:
        """Returns the settings with a size that does not stretch the image."""
        image = self._arguments.get("image", self._arguments.get("control_image"))
        if not isinstance(image, Image.Image) or self._arguments.keys() & {"width", "height"}:
            return settings
        usual = sizes.usual_size(self.pipeline, self._parameters)
        if not (settings.width or settings.height or (usual and "width" in self._parameters)):
            return settings
        width, height = sizes.in_proportion(image.size, settings.width, settings.height, usual or image.size)
        if "width" in self._parameters or "image" not in self._arguments:
            return replace(settings, width=width, height=height)
        self._arguments["image"] = image.resize((width, height))  # This pipeline takes no size, and keeps the image's.
        return replace(settings, width=None, height=None)

    def _set_guidance(self, scale: float) -> None:
        """A model either has the scale as an input, or runs a second pass. Pipelines have an argument for each way."""
        is_input, guiders = guidance.is_an_input(self.pipeline), guidance.guiders(self.pipeline)
        is_off = not is_input and scale <= guidance.scale_for_none(self.pipeline)
        if guiders and not is_input:
            for name, guider in guiders.items():
                vars(self.pipeline)[name] = guider.new(guidance_scale=scale, enabled=not is_off)
        else:
            self._set(_SCALES[::-1] if is_input is False else _SCALES, scale, "--guidance")
        if is_off:
            self._arguments = guidance.other_passes_off(self._parameters) | self._arguments
            if self._arguments.get("negative_prompt") and "true_cfg_scale" not in self._parameters:
                self._note("The negative prompt has no effect while guidance is off.")

    def _turn_guidance_off_if_distilled(self) -> None:
        can_guide = self._parameters.keys() & _SCALES or guidance.guiders(self.pipeline)
        if can_guide and (sign := guidance.sign_of_distillation(self.pipeline)):
            many = "num_inference_steps" not in self._arguments and (self._value("num_inference_steps") or 0) > 8
            advice = " It needs few --steps, usually 4 to 8." if many else ""
            self._note(f"The model is distilled, by {sign}, so guidance is off. --guidance turns it on.{advice}")
            self._set_guidance(guidance.scale_for_none(self.pipeline))

    def _complete_guidance(self) -> None:
        """A pipeline with `true_cfg_scale` runs its second pass only if it also has a negative prompt."""
        if (scale := self._value("true_cfg_scale")) is None:
            return
        if scale > 1 and self._value("negative_prompt") is None:
            self._arguments["negative_prompt"] = " "  # As on Qwen-Image's model card.
        elif scale <= 1 and self._arguments.get("negative_prompt"):
            self._note("The negative prompt has no effect unless true_cfg_scale is above 1: --set true_cfg_scale=4.")

    def _check_complete(self, has_prompt: bool) -> None:
        names = list(self._parameters)
        if "output_type" not in names or any(name.startswith("audio_") and name.endswith("_in_s") for name in names):
            raise OptionError(f"{self._name} makes neither images nor videos. Use it through headrace.from_pretrained.")
        if "prompt" in names and not has_prompt:
            raise OptionError(f"{self._name} needs a prompt: headrace run MODEL PROMPT")
        # Pipelines that transform an image give it a default of None all the same.
        transforms = "strength" in names or "controlnet_conditioning_scale" in names
        if names[0] == "image" and "image" not in self._arguments:
            transforms = transforms or not tasks.can_start_from_text(self.pipeline)
        transforms = transforms and not tasks.is_modular(self.pipeline)
        for name in (name for name in names if name not in self._arguments and name != "prompt"):
            required = self._parameters[name] is tasks.REQUIRED
            if name in ("image", "control_image") and (required or transforms):
                flag = f"--set {name}=FILE" if "image" in self._arguments else "--image FILE"
                raise OptionError(f"{self._name} needs an image to start from: add {flag}.")
            if name == "mask_image" and (required or transforms):
                raise OptionError(f"{self._name} needs a mask: add --mask FILE.")
            if required:
                raise OptionError(f"{self._name} needs `{name}`. Add --set {name}=VALUE, or use it from Python.")

    def _check_steps(self) -> None:
        """Pipelines with a UNet run `strength` of the steps, rounded down, and crash where that leaves none."""
        steps, strength = self._value("num_inference_steps"), self._value("strength")
        if hasattr(self.pipeline, "unet") and steps and isinstance(strength, int | float) and steps * strength < 1:
            raise OptionError(
                f"A strength of {strength} leaves none of {steps} steps. Raise --steps or --set strength=."
            )

    def _set_rate(self, fps: float | None) -> float | None:
        if not makes_video(self.pipeline):
            if fps is not None:
                raise OptionError(f"{self._name} makes no videos, so it takes no --fps. Leave it out.")
            return None
        if fps is not None and self._parameters.keys() & rates.PARAMETERS:  # Motion and sound depend on it.
            self._set(rates.PARAMETERS, fps, "--fps")
        return fps or next(filter(None, map(self._value, rates.PARAMETERS)), None) or rates.of_frames(self.pipeline)

    def run(self, prompt: str | None, seed: int, on_step: Callable[[], None] | None) -> Callable[[Any], list[Picture]]:
        """The work for one prompt and seed, to be given `self.pipeline` or a copy of it."""

        def after_step(*_: Any) -> dict[str, Any]:
            assert on_step
            on_step()
            return {}

        def work(pipeline: Any) -> list[Picture]:
            torch.manual_seed(seed)  # For what draws random numbers without asking the generator.
            ours = {
                "prompt": prompt,
                "output_type": "pil",
                "generator": torch.Generator().manual_seed(seed),  # On the CPU: the same noise everywhere.
                "callback_on_step_end": on_step and after_step,
            }
            ours = {name: value for name, value in ours.items() if name in self._parameters and value is not None}
            try:
                result = pipeline(**self._arguments, **ours)
            except HeadraceError:
                raise
            except ValueError as error:  # How a pipeline refuses a size or a number of steps.
                raise OptionError(f"{self._name}: {error}") from error
            except TypeError as error:
                if not self._has_extras:
                    raise
                raise OptionError(f"{self._name}: {error}. Check the values of --set.") from error
            return self._pictures(pipeline, result.values if tasks.is_modular(pipeline) else result, prompt, seed)

        return work

    def _pictures(self, pipeline: Any, result: Any, prompt: str | None, seed: int) -> list[Picture]:
        batch = next((result[name] for name in _RESULT_FIELDS if name in result), None)
        if batch is None:
            raise HeadraceError(f"{self._name} returned neither images nor videos.")
        if self._fps is None:  # An image in layers is a list of them.
            clips = [[image] for entry in batch for image in (entry if isinstance(entry, list) else [entry])]
        else:
            clips = [list(batch)] if isinstance(batch[0], Image.Image) else [list(frames) for frames in batch]
        steps = getattr(pipeline, "num_timesteps", None) or self._value("num_inference_steps") or 1
        record = self._record(pipeline, prompt, seed)
        sounds = dict(enumerate(rates.sounds(pipeline, result, self._note)))
        return [Picture(frames, seed, steps, record, self._fps, sounds.get(at)) for at, frames in enumerate(clips)]

    def _record(self, pipeline: Any, prompt: str | None, seed: int) -> dict[str, Any]:
        values = {name: self._value(name) for name in (*_RECORDED, *self._arguments)}
        if guider := guidance.guiders(pipeline).get("guider"):
            values["guidance_scale"] = guider.config.guidance_scale
        tiled = getattr(getattr(pipeline, "vae", None), "use_tiling", None) or None
        values = {"pipeline": self._name, "prompt": prompt, "seed": seed, **values, "fps": self._fps, "tiled": tiled}
        return {name: value for name, value in values.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float)
