"""The size of a result that starts from an image. Pipelines stretch the image to whatever size they draw."""

import math
from collections.abc import Mapping
from typing import Any

_MULTIPLE = 32
"""Of pixels, in a width or height that suits the VAE and the patches of the common families."""


def in_proportion(
    image: tuple[int, int], width: int | None, height: int | None, usual: tuple[int, int]
) -> tuple[int, int]:
    """A side that is not given follows the image's proportions. With neither, the area is that of the `usual` size."""
    ratio = image[0] / image[1]
    if width or height:
        return width or _rounded((height or 0) * ratio), height or _rounded((width or 0) / ratio)
    if math.isclose(ratio, usual[0] / usual[1], rel_tol=0.03):  # 832 by 480 stands for 16:9.
        return usual
    area = usual[0] * usual[1]
    return _rounded(math.sqrt(area * ratio)), _rounded(math.sqrt(area / ratio))


def usual_size(pipeline: Any, parameters: Mapping[str, Any]) -> tuple[int, int] | None:
    """What the pipeline draws when it is not told. None if it chooses by the image, or has only one size."""
    width, height = parameters.get("width"), parameters.get("height")
    if isinstance(width, int) and isinstance(height, int):
        return width, height
    unet = getattr(getattr(pipeline, "unet", None), "config", {})
    latents = getattr(pipeline, "default_sample_size", None) or ("mask_image" in parameters and unet.get("sample_size"))
    if latents and isinstance(latents, int) and parameters.keys() & {"strength", "mask_image", "control_image"}:
        return (latents * pipeline.vae_scale_factor,) * 2
    return None


def _rounded(pixels: float) -> int:
    return max(round(pixels / _MULTIPLE), 1) * _MULTIPLE
