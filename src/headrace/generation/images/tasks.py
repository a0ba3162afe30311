"""What a pipeline takes, and which of its relatives takes the images that it is given."""

import inspect
from typing import Any

import diffusers

from headrace.errors import OptionError
from headrace.generation.images import Settings
from headrace.integrations.diffusers.pipelines import relative

REQUIRED = inspect.Parameter.empty


def is_modular(pipeline: Any) -> bool:
    return isinstance(pipeline, diffusers.ModularPipeline)


def parameters_of(pipeline: Any) -> dict[str, Any]:
    """The arguments of its call, with their defaults."""
    if is_modular(pipeline):
        return {name: default for name, default in pipeline.default_call_parameters.items() if name}
    parameters = inspect.signature(pipeline.__call__).parameters.values()
    return {arg.name: arg.default for arg in parameters if arg.kind not in (arg.VAR_POSITIONAL, arg.VAR_KEYWORD)}


def can_start_from_text(pipeline: Any) -> bool:
    """Flux.2, for one, has an image as its first argument, and needs none."""
    from diffusers.pipelines.auto_pipeline import AUTO_TEXT2IMAGE_PIPELINES_MAPPING  # It imports every pipeline.

    return type(pipeline) in AUTO_TEXT2IMAGE_PIPELINES_MAPPING.values()


def for_images(pipeline: Any, settings: Settings) -> tuple[Any, dict[str, Any]]:
    """The pipeline to call, which shares its models with this one, and the arguments that hold the images."""
    images, extra, parameters = list(settings.images), dict(settings.extra), parameters_of(pipeline)
    if settings.mask is not None:
        extra["mask_image"] = settings.mask
    if len(images) == 1 and "control_image" in parameters.keys() - extra.keys() and "image" not in parameters:
        extra["control_image"] = images.pop()
    needed = extra.keys() & {"image", "mask_image", "control_image"} | ({"image"} if images else set())
    if needed - parameters.keys():
        pipeline = _relative_taking(pipeline, needed)
        parameters = parameters_of(pipeline)

    if len(images) == 2 and "last_image" in parameters:
        extra["last_image"] = images.pop()
    # Image-to-image and image-to-video pipelines would take a list for a batch, with a prompt for each.
    if len(images) > 1 and parameters.keys() & {"strength", "num_frames"} and not is_modular(pipeline):
        raise OptionError(f"{type(pipeline).__name__} starts from one --image. A mask is given with --mask.")
    if images and "image" in extra:
        raise OptionError("Give either --image or --set image=, not both.")
    if images:
        extra["image"] = images[0] if len(images) == 1 else images
    return pipeline, extra


def _relative_taking(pipeline: Any, needed: set[str]) -> Any:
    tasks = ["Inpaint", "Inpainting"] if "mask_image" in needed else ["Img2Img"]
    # Other video models have weights of their own for starting from an image.
    if type(pipeline).__name__.startswith("LTX") or pipeline.config.get("expand_timesteps"):
        tasks.append("ImageToVideo")
    for cls in filter(None, (relative(type(pipeline), task) for task in tasks)):
        if needed <= inspect.signature(cls.__call__).parameters.keys():
            # Not `from_pipe`, which casts the models to fp32.
            parts, accepted = {**pipeline.config, **pipeline.components}, inspect.signature(cls.__init__).parameters
            other = cls(**{name: part for name, part in parts.items() if name in accepted})
            other.register_to_config(_name_or_path=pipeline.config.get("_name_or_path"))
            return other
    what = "mask" if "mask_image" in needed else "such image" if "control_image" in needed else "--image"
    raise OptionError(f"{type(pipeline).__name__} takes no {what}. Leave it out, or use a model that was made for it.")
