"""`headrace run` for diffusion pipelines."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from headrace.cli import outputs, shared, terminal
from headrace.cli.session import Session
from headrace.errors import OptionError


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

    def files(self) -> list[str | None]:
        """Those that these options name as inputs."""
        return []


def check(session: Session, options: PictureOptions) -> None:
    """What can be judged before the download, when the model may yet turn out to be a language model."""
    if session.output and not session.prompts:
        from headrace.generation.images import check_suffix

        check_suffix(session.output)


def draw(pipeline: Any, session: Session, options: PictureOptions) -> None:
    from headrace.generation import images

    shared.refuse({"prompts": session.prompts}, "language models")
    if len(session.images) > 1:
        raise OptionError("A pipeline takes one --image.")
    flags = shared.given(**vars(options)) | session.settings
    if session.images:
        flags["image"] = images.open_image(session.images[0])
    job = images.Job(pipeline, session.prompt, session.seed, flags)
    output = session.output or session.inputs.writable(outputs.unused_name(job.default_suffix))
    job.check_output(output)
    with session.measured(pipeline, "step") as meter:
        with meter.working():
            pictures, steps = job.run()
            meter.add(steps)
        with outputs.replacing(output) as partial:
            job.save(pictures, partial)
        terminal.out(f"{output}\n")
