"""`headrace run`: its arguments, and the order in which they are checked and used."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import headrace
from headrace.cli import bars, files, ranks, shared, terminal
from headrace.cli.session import Session
from headrace.errors import HeadraceError, OptionError

BATCH_SIZE = 32


def run(
    context: Context,
    model: shared.Model,
    prompt: Annotated[str | None, Argument(metavar="PROMPT", help="Leave it out to chat with a chat model.")] = None,
    ram: shared.Ram = None,
    vram: shared.Vram = None,
    offload_device: shared.OffloadDevice = None,
    headroom: shared.Headroom = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    storage_dtype: shared.StorageDtype = None,
    reader: shared.Reader = None,
    spill_dir: Annotated[str | None, Option(metavar="DIR", help="For weights in no budget and no file.")] = None,
    pin_memory: Annotated[bool | None, Option(help="Pin host memory for copies to the GPU.")] = None,
    keep: shared.Keep = None,
    stream: shared.Stream = None,
    blocks_to_swap: shared.BlocksToSwap = None,
    swap_io_components: shared.SwapIoComponents = False,
    revision: shared.Revision = None,
    variant: shared.Variant = None,
    subfolder: shared.Subfolder = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    lora: Annotated[list[str] | None, Option(metavar="FILE[:SCALE]", help="Apply a LoRA. Repeatable.")] = None,
    seed: Annotated[int | None, Option(metavar="N", min=0, max=2**64 - 1, help="Make sampling repeatable.")] = None,
    report: Annotated[str | None, Option(metavar="FILE", help="Write a trace of the run, as .html or .json.")] = None,
    draft: Annotated[
        str | None, Option(metavar="MODEL", help="Language models: a small one that drafts tokens for it to check.")
    ] = None,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="Language models: answer each line, as JSON Lines. - is stdin.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", min=1, help=f"With --prompts: the most at once, {BATCH_SIZE} unless given.")
    ] = None,
    max_new_tokens: Annotated[int | None, Option(metavar="N", min=1, help="Language models: longest answer.")] = None,
    steps: Annotated[int | None, Option(metavar="N", min=1, help="Pipelines: denoising steps.")] = None,
    width: Annotated[int | None, Option(metavar="N", min=1, help="Pipelines: width in pixels.")] = None,
    height: Annotated[int | None, Option(metavar="N", min=1, help="Pipelines: height in pixels.")] = None,
    frames: Annotated[int | None, Option(metavar="N", min=1, help="Pipelines: frames of video.")] = None,
    image: Annotated[str | None, Option(metavar="FILE", help="Pipelines: an image to start from.")] = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="FILE", help="The image or video, or the answers to --prompts.")
    ] = None,
) -> None:
    """Run a language model or a diffusion pipeline within a memory budget."""
    source = os.path.expanduser(model)
    options = shared.passed_on(context) | shared.given(pin_memory=pin_memory, draft=draft and os.path.expanduser(draft))
    flags = shared.given(steps=steps, width=width, height=height, frames=frames, image=image)
    text_flags = shared.given(max_new_tokens=max_new_tokens, prompts=prompts)

    with terminal.plain_errors(), ranks.joined(device) as team:
        # All that can be judged without the model comes before its download.
        if prompts is not None and prompt is not None:
            raise OptionError("Give either a PROMPT or --prompts, not both.")
        if prompts is None and batch_size is not None:
            raise OptionError("--batch-size is for --prompts.")
        if team.options:
            _refuse(shared.given(lora=lora or None, draft=draft), "one process, and torchrun has started several")
        if not team.leads:
            report = output = None
        loras = [files.parse_lora(text) for text in lora or ()]
        report_path = None if report is None else files.report_path(report)
        output_path = None if output is None else files.writable(output)
        if report_path and output_path and report_path.resolve() == output_path.resolve():
            raise OptionError(f"-o and --report both name {output_path}. Choose another name for one.")
        lines = None if prompts is None else team.agree(lambda: files.read_prompts(prompts, output_path))
        if prompt is not None:
            prompt = prompt.encode(errors="surrogateescape").decode(errors="replace")  # Arguments can be any bytes.
        if image is not None:
            from headrace.generation.images import open_image

            flags["image"] = open_image(Path(os.path.expanduser(image)))
        if output_path and not lines:
            from headrace.generation.images import check_suffix

            check_suffix(output_path)

        session = Session(_load(source, options | team.options), loras, seed, report_path, team)
        if not hasattr(session.model, "forward"):  # Models have one, and pipelines do not.
            _refuse(text_flags, f"language models, and {model} is a diffusion pipeline")
            session.draw(prompt, flags, output_path)
            return
        _refuse(flags, f"diffusion pipelines, and {model} is not one")
        tokenizer = _tokenizer(session.model, source, shared.passed_on(context, shared.HUB_OPTIONS))
        if lines:
            session.answer_all(tokenizer, lines, max_new_tokens, batch_size or BATCH_SIZE, output_path)
        else:
            _refuse(shared.given(output=output), "diffusion pipelines and --prompts")
            session.talk(tokenizer, prompt, max_new_tokens)


def _refuse(flags: dict[str, Any], purpose: str) -> None:
    for name in flags:
        raise OptionError(f"--{name.replace('_', '-')} is for {purpose}.")


def _load(source: str, options: dict[str, Any]) -> Any:
    try:
        with bars.only_downloads():
            return headrace.from_pretrained(source, **options)
    except ValueError as error:  # How the libraries refuse an unknown architecture, or code that is not trusted.
        raise HeadraceError(str(error)) from error


def _tokenizer(model: Any, source: str, hub_options: dict[str, Any]) -> Any:
    from headrace.generation import text

    text.check_writes_text(model)
    with bars.only_downloads():
        return text.load_tokenizer(source, **hub_options)
