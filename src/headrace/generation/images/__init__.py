"""Prompts and settings in, images or videos out, from any diffusers pipeline."""

import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image

from headrace.errors import OptionError
from headrace.generation.vision import as_seen, in_rgba

log = logging.getLogger("headrace")

AT_ONCE = 16
"""How many pictures go through the components together. Each keeps its embeddings and latents on the device."""


@dataclass
class Settings:
    """None leaves a setting to the pipeline."""

    steps: int | None = None
    width: int | None = None
    height: int | None = None
    frames: int | None = None
    fps: float | None = None
    negative_prompt: str | None = None
    guidance: float | None = None
    images: Sequence[Image.Image] = ()
    mask: Image.Image | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    """Any other arguments of the pipeline's call."""


@dataclass
class Picture:
    """An image, which has one frame, or a video."""

    frames: list[Image.Image]
    seed: int
    steps: int
    record: dict[str, Any]
    """What it takes to make it again, as plain values."""
    fps: float | None = None
    sound: tuple[Any, int] | None = None
    """Samples from -1 to 1, by channel, and how many make a second."""


def open_image(path: Path, flag: str = "--image", masked: bool = False) -> Image.Image:
    """`masked` keeps the colours beneath what is transparent: a mask editor saves its mask as the image's alpha."""
    image = _read(path, flag)
    return image.convert("RGB") if masked else as_seen(image)


def open_mask(path: Path, flag: str = "--mask") -> Image.Image:
    """White where the file is white. In a file with transparency, that is the mask, unless only white is painted."""
    image = _read(path, flag)
    mask = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image).convert("RGB")
    alpha = image.getchannel("A")
    if any(alpha.histogram()[:128]) and any(as_seen(image).convert("L").histogram()[:250]):
        mask = alpha.point(lambda opacity: 255 - opacity).convert("RGB")
    if not mask.getbbox():
        raise OptionError(f"{flag} {path} is all black. Paint white, or erase, what is to be redrawn.")
    return mask


def _read(path: Path, flag: str) -> Image.Image:
    try:
        with Image.open(path) as image:
            return in_rgba(image)
    except (OSError, Image.DecompressionBombError) as error:
        raise OptionError(f"{flag} {path} cannot be read: {error}") from error


def draw(
    pipeline: Any,
    prompts: Sequence[str | None],
    settings: Settings,
    seed: int | None = None,
    count: int = 1,
    on_step: Callable[[], None] | None = None,
    note: Callable[[str], None] = log.warning,
    at_once: int = AT_ONCE,
) -> Iterator[Picture]:
    """`count` pictures for each prompt, from the seeds `seed`, `seed + 1` and so on. Each is what it would be alone.

    The settings are checked at once, and the work is done as the pictures are asked for. `on_step` may raise, to stop
    it. One drawing at a time: they share the pipeline's models.
    """
    # Not at the top: a bad path is refused without the wait for torch.
    from headrace.generation.images import lockstep, tiling
    from headrace.generation.images.call import Call

    call = Call(pipeline, settings, has_prompt=prompts[0] is not None, note=note)
    first = secrets.randbits(32) if seed is None else seed
    jobs = [(prompt, (first + number) % 2**64) for prompt in prompts for number in range(count)]

    def pictures() -> Iterator[Picture]:
        with tiling.when_memory_runs_out(call.pipeline, note):
            for start in range(0, len(jobs), at_once):
                runs = [call.run(prompt, seed, on_step) for prompt, seed in jobs[start : start + at_once]]
                for results in lockstep.run_all(call.pipeline, runs):
                    yield from results

    return pictures()


def makes_video(pipeline: Any) -> bool:
    from headrace.generation.images import tasks

    return bool({"num_frames", "video_length", "video"} & tasks.parameters_of(pipeline).keys())
