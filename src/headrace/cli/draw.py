"""`headrace run` for diffusion pipelines."""

import math
import os
import re
import secrets
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from headrace.cli import outputs, terminal
from headrace.cli.session import Session
from headrace.errors import HeadraceError, OptionError

if TYPE_CHECKING:
    from headrace.generation.images import Picture, Settings

_ORIGIN = ("model", "revision", "variant", "config", "component", "dtype", "storage_dtype", "lora")


@dataclass
class PictureOptions:
    steps: Annotated[int | None, Option(metavar="N", min=1, help="Pipelines: denoising steps.")] = None
    width: Annotated[int | None, Option(metavar="N", min=1, help="Pipelines: width in pixels.")] = None
    height: Annotated[int | None, Option(metavar="N", min=1, help="Pipelines: height in pixels.")] = None
    frames: Annotated[int | None, Option(metavar="N", min=1, help="Pipelines: frames of video.")] = None
    negative_prompt: Annotated[str | None, Option(metavar="TEXT", help="Pipelines: what to steer away from.")] = None
    guidance: Annotated[float | None, Option(metavar="G", min=0, help="Pipelines: the guidance scale.")] = None
    count: Annotated[int | None, Option(metavar="N", min=1, help="Pipelines: results for each prompt.")] = None
    fps: Annotated[int | None, Option(metavar="N", min=1, help="Pipelines: frames a second of video.")] = None
    mask: Annotated[str | None, Option(metavar="FILE", help="Pipelines: white where --image is to be redrawn.")] = None

    def files(self) -> list[str | None]:
        """Those that these options name as inputs."""
        return [self.mask]


def check(session: Session, options: PictureOptions) -> None:
    """What can be judged before the download, when the model may yet turn out to be a language model."""
    if options.guidance is not None and not math.isfinite(options.guidance):
        raise OptionError(f"--guidance {options.guidance}: give a number such as 4.5.")
    if options.mask is not None:
        if not session.images:
            raise OptionError("--mask needs the --image that it belongs to.")
        _open_mask(options.mask, "--mask")
    if session.output and not session.prompts:
        from headrace.generation.images.files import check_suffix

        check_suffix(session.output)


def refuse_a_part(model: Any, source: str) -> None:
    """The file that ComfyUI calls a model is a denoiser alone, with no text encoder or VAE."""
    if any(cls.__name__ == "ModelMixin" for cls in type(model).__mro__):  # diffusers may not be installed.
        kind = type(model).__name__
        name = "unet" if "UNet" in kind else "transformer" if "Transformer" in kind else "NAME"
        raise OptionError(
            f"{source} is a {kind}, which is one part of a pipeline. Name the pipeline's repository or folder too: "
            f"headrace run PIPELINE PROMPT --component {name}={source}"
        )


def draw(pipeline: Any, session: Session, options: PictureOptions, loaded_with: dict[str, Any] | None = None) -> None:
    from headrace.generation import images
    from headrace.generation.images.tiling import DecodingError

    prompts = list(session.prompts.values()) if session.prompts else [session.prompt]
    seed = secrets.randbits(32) if session.seed is None else session.seed
    settings, each_prompt = _settings(session, options), options.count or 1
    at_once = session.batch_size or images.AT_ONCE
    pictures = images.draw(pipeline, prompts, settings, seed, each_prompt, note=terminal.note, at_once=at_once)
    name = _output_name(session.output, images.makes_video(pipeline), options)
    may_replace = session.output is not None and len(prompts) * each_prompt == 1
    session.inputs.writable(name if may_replace else _unused(name))
    terminal.note(f"Seed {seed}" + (f" to {seed + each_prompt - 1}" if each_prompt > 1 else ""))

    with session.measured(pipeline, "step") as meter, meter.working():
        steps = 0
        try:
            for picture in pictures:
                picture.record = _origin(loaded_with or {}) | picture.record
                _save(picture, name if may_replace else _unused(name))
                may_replace, steps = False, steps + picture.steps
        except DecodingError as error:
            from safetensors.torch import save_file

            kept = {f"latents-{at}" if at > 1 else "latents": one for at, one in enumerate(error.latents, 1)}
            save_file(kept, path := _unused(name.with_suffix(".safetensors")))
            raise HeadraceError(f"{error} The denoising is kept: {path} has what vae.decode() takes.") from error
        meter.add(steps)


def _origin(given: dict[str, Any]) -> dict[str, Any]:
    """The options that say which weights these are. Pictures get shared, so paths lose their folders."""

    def without_folders(text: str) -> str:
        component, value = re.fullmatch(r"(\w+=)?(.*)", text, re.DOTALL).groups("")  # type: ignore[union-attr]
        path = os.path.expanduser(value)
        is_local = os.path.exists(path) or os.path.exists(path.rpartition(":")[0])
        return component + os.path.basename(os.path.abspath(path)) if is_local else text

    found = {name: given[name] for name in _ORIGIN if given.get(name)}
    return {
        name: without_folders(value) if isinstance(value, str) else [without_folders(part) for part in value]
        for name, value in found.items()
    }


def _settings(session: Session, options: PictureOptions) -> "Settings":
    from headrace.generation.images import Settings, open_image

    masked = options.mask is not None or "mask_image" in session.settings

    def value_of(name: str, value: Any) -> Any:
        """The arguments that take images are given the names of files."""
        if not name.endswith(("image", "images", "mask")):
            return value
        if isinstance(value, list):
            return [value_of(name, part) for part in value]
        if not isinstance(value, str):
            return value
        flag = f"--set {name}:"
        return _open_mask(value, flag) if "mask" in name else open_image(Path(os.path.expanduser(value)), flag)

    return Settings(
        **{name: value for name, value in vars(options).items() if name not in ("count", "mask")},
        images=[open_image(path, masked=masked) for path in session.images],
        mask=None if options.mask is None else _open_mask(options.mask, "--mask"),
        extra={name: value_of(name, value) for name, value in session.settings.items()},
    )


def _open_mask(name: str, flag: str) -> Any:
    from headrace.generation.images import open_mask

    return open_mask(Path(os.path.expanduser(name)), flag)


def _output_name(given: Path | None, is_video: bool, options: PictureOptions) -> Path:
    from headrace.generation.images import files

    if given is None:
        return Path("output.mp4" if is_video else "output.png")
    if not is_video:
        files.check_suffix(given, files.IMAGE_SUFFIXES, "image")
    elif options.frames == 1:
        files.check_suffix(given)
    else:
        files.check_suffix(given, files.VIDEO_SUFFIXES, "video")
    return given


def _unused(name: Path) -> Path:
    """The first of out.png, out-2.png and so on that does not exist."""
    numbered = (name if number == 1 else name.with_stem(f"{name.stem}-{number}") for number in count(1))
    return next(path for path in numbered if not os.path.lexists(path))


def _save(picture: "Picture", path: Path) -> None:
    from headrace.generation.images import files

    if picture.sound and path.suffix.lower() in files.IMAGE_SUFFIXES:
        terminal.note(f"{path} cannot hold the sound. An .mp4 would.")
    with outputs.replacing(path) as partial:
        files.save(picture, partial)
    terminal.out(f"{path}\n")
