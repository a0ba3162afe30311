"""`headrace run`: its arguments, and the order in which they are checked and used."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from headrace.cli import draw, files, outputs, ranks, shared, talk, terminal
from headrace.cli.loading import Additions, Loading, is_pipeline
from headrace.cli.session import Session
from headrace.errors import OptionError


@shared.with_groups
def run(
    *,
    loading: Loading,
    additions: Additions,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="Leave it out to chat with a chat model. - is all of stdin.")
    ] = None,
    prompts: Annotated[str | None, Option(metavar="FILE", help="A prompt on each line. - is stdin.")] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", min=1, help=f"With --prompts: the most at once. For text, {talk.BATCH_SIZE}.")
    ] = None,
    image: Annotated[
        list[str] | None, Option(metavar="FILE", help="An image to ask about, or to start from. Repeatable.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", min=0, max=2**64 - 1, help="Make sampling repeatable.")] = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="Any other argument of generate() or of the pipeline. Repeatable."),
    ] = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="The image or video, or the answers to --prompts.")
    ] = None,
    report: Annotated[str | None, Option(metavar="FILE", help="Write a trace of the run, as .html or .json.")] = None,
    text: talk.TextOptions,
    picture: draw.PictureOptions,
) -> None:
    """Run a language model or a diffusion pipeline within a memory budget."""
    with terminal.plain_errors(), ranks.joined(loading.device) as team:
        # All that can be judged without the model comes before its download, and before torch is imported.
        if prompts is not None and prompt is not None:
            raise OptionError("Give either a PROMPT or --prompts, not both.")
        if prompts is None:
            shared.refuse({"batch_size": batch_size}, "--prompts")
        if team.options:
            shared.refuse(vars(additions), "one process, and torchrun has started several")
        pairs = shared.parse_pairs("--set", settings)
        inputs = outputs.Inputs(
            files=[prompts, text.audio, *(image or ()), *picture.files(), *pairs.values()],
            models=[*loading.sources(), *additions.sources()],
        )
        output_path, report_path = _outputs(inputs, output, report) if team.leads else (None, None)
        loading.check()
        session = Session(
            prompt=None if prompt is None else team.agree(lambda: _prompt(prompt)),
            prompts=None if prompts is None else team.agree(lambda: files.read_prompts(prompts)),
            batch_size=batch_size,
            images=[_image(name) for name in image or ()],
            settings={name: shared.parse_value(value) for name, value in pairs.items()},
            seed=seed,
            output=output_path,
            report=report_path,
            inputs=inputs,
            team=team,
        )
        text.sound_file()
        draw.check(session, picture)

        terminal.starting(f"Loading {loading.model}")
        model = loading.load(**additions.arguments(), **team.options)
        if is_pipeline(model):
            shared.refuse(vars(text), f"language models, and {loading.model} is a diffusion pipeline")
            additions.add_loras(model)
            draw.draw(model, session, picture, vars(loading) | vars(additions))
        else:
            draw.refuse_a_part(model, loading.model)
            shared.refuse(vars(picture), f"diffusion pipelines, and {loading.model} is not one")
            talk.check(model)
            tokenizer = loading.load_tokenizer()
            additions.add_loras(model)
            talk.talk(model, tokenizer, session, text, loading.headroom)


def _outputs(inputs: outputs.Inputs, output: str | None, report: str | None) -> tuple[Path | None, Path | None]:
    if report is not None and Path(report).suffix.lower() not in (".html", ".json"):
        raise OptionError(f"--report {report}: the name must end in .html or .json.")
    output_path = None if output is None else inputs.writable(output)
    report_path = None if report is None else inputs.writable(report, "--report")
    if report_path and output_path and report_path.resolve() == output_path.resolve():
        raise OptionError(f"-o and --report both name {output_path}. Choose another name for one.")
    return output_path, report_path


def _prompt(argument: str) -> str:
    if argument != "-":
        return shared.as_text(argument)
    if text := files.read_stdin():
        return text
    raise OptionError("The prompt is -, but standard input is empty. Pipe some text to the command.")


def _image(name: str) -> Path:
    from headrace.generation.images import open_image

    path = Path(os.path.expanduser(name))
    open_image(path)
    return path
