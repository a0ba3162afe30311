"""`headrace run` for models that write text: one answer, a chat, a file of prompts, or a transcript."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from headrace.cli import files, outputs, shared, terminal
from headrace.cli.session import Session
from headrace.errors import OptionError

BATCH_SIZE = 32
_OURS = {"inputs", "input_ids", "attention_mask", "streamer", "num_return_sequences", "return_dict_in_generate"}
"""The arguments of `generate` that the command cannot leave to --set."""


@dataclass
class TextOptions:
    system: Annotated[str | None, Option(metavar="TEXT", help="Chat models: the system prompt.")] = None
    temperature: Annotated[
        float | None, Option(metavar="T", min=0, max=100, help="Language models: 0 takes the likeliest token.")
    ] = None
    top_p: Annotated[
        float | None, Option(metavar="P", min=0, max=1, help="Language models: sample from this much probability.")
    ] = None
    think: Annotated[bool | None, Option(help="Reasoning models: whether to think before answering.")] = None
    audio: Annotated[str | None, Option(metavar="FILE", help="Speech models: what to listen to.")] = None
    max_new_tokens: Annotated[int | None, Option(metavar="N", min=1, help="Language models: longest answer.")] = None

    def sound_file(self) -> Path | None:
        path = None if self.audio is None else Path(os.path.expanduser(self.audio))
        if path and not path.is_file():
            raise OptionError(f"--audio {self.audio} cannot be read: there is no such file.")
        return path

    def settings(self, more: dict[str, Any]) -> dict[str, Any]:
        """For `generate`, with those of --set."""
        from headrace.generation.writer import sampling

        for name in more.keys() & _OURS:
            raise OptionError(f"--set {name}: the command sets that itself. Use the model from Python.")
        # A limit on sampling means nothing without it, by whichever flag it comes.
        limits = {name: more.get(name) for name in ("top_p", "top_k", "min_p")} | shared.given(top_p=self.top_p)
        temperature = more.get("temperature") if self.temperature is None else self.temperature
        for name, value in shared.given(temperature=temperature, **limits).items():
            if not (isinstance(value, int | float) and value >= 0):
                raise OptionError(f"{name}={value!r} is not a number of 0 or more.")
        rest = {name: value for name, value in more.items() if name not in ("temperature", *limits)}
        return sampling(temperature, **limits) | rest | shared.given(max_new_tokens=self.max_new_tokens)


def check(model: Any) -> None:
    from headrace.generation import speech, text

    text.check_writes_text(model, ("input_ids", *speech.INPUTS))


def talk(model: Any, processor: Any, session: Session, options: TextOptions, headroom: str | None) -> None:
    from headrace.cli.chat import Chat
    from headrace.generation import speech, text
    from headrace.generation.memory import Memory
    from headrace.generation.prompts import Template

    if not session.prompts:
        shared.refuse({"output": session.output}, "diffusion pipelines and --prompts")
    template, settings = Template(processor), options.settings(session.settings)
    if model.main_input_name in speech.INPUTS and not template.source:
        _transcribe(model, processor, session, options, settings)
        return
    settings = text.configure(model, settings)
    if model.generation_config.stop_strings:
        settings["tokenizer"] = template.tokenizer
    system = options.system and shared.as_text(options.system)
    opening = text.Opening(system, options.think, _media(processor, session, options))
    opening.check(template)
    memory = Memory(model, headroom, agree=session.team.agree)
    if session.prompts:
        _answer_all(model, template, session, options, opening, settings, memory)
        return
    if session.prompt is None and not template.source:
        raise OptionError(f"{model.name_or_path} is not a chat model, so it needs a prompt: headrace run MODEL PROMPT")
    prompt = session.prompt
    if prompt is not None and (piped := session.team.agree(files.read_piped)):
        prompt = f"{prompt}\n\n{piped}".lstrip("\n")
    with session.measured(model, "token") as meter:
        text.seed(model, session.team.keep_in_step(model, session.seed))
        chat = Chat(model, processor, options.max_new_tokens, opening, settings, memory, meter, prompt is None)
        if prompt is None:
            chat.converse(session.team)
        else:
            chat.answer(prompt)


def _media(processor: Any, session: Session, options: TextOptions) -> list[dict[str, Any]]:
    if session.prompts:
        shared.refuse({"image": session.images, "audio": options.audio}, "one prompt or a chat, not for --prompts")
    parts: list[dict[str, Any]] = []
    for file in session.images:
        from PIL import Image

        from headrace.generation.vision import as_seen

        with Image.open(file) as image:
            parts.append({"type": "image", "image": as_seen(image)})
    if path := options.sound_file():
        from headrace.generation.speech import read_sound

        parts.append({"type": "audio", "audio": read_sound(path, processor)})
    return parts


def _transcribe(model: Any, processor: Any, session: Session, options: TextOptions, settings: dict[str, Any]) -> None:
    from headrace.generation import speech, text

    unused = {"system": options.system, "think": options.think, "image": session.images, "prompts": session.prompts}
    shared.refuse(unused, "language models, and this one only listens")
    if session.prompt is not None or not (path := options.sound_file()):
        raise OptionError(f"{model.name_or_path} takes sound and no prompt: headrace run MODEL --audio FILE")
    sound = speech.read_sound(path, processor)
    with session.measured(model, "token") as meter:
        text.seed(model, session.team.keep_in_step(model, session.seed))
        with meter.working():
            tokens = speech.transcribe(model, processor, sound, settings)
            meter.add(len(tokens))
        words = processor.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        terminal.out(words.strip() + "\n")


def _answer_all(
    model: Any, template: Any, session: Session, options: TextOptions, opening: Any, settings: Any, memory: Any
) -> None:
    from headrace.cli.chat import CUT_OFF
    from headrace.generation import batches, text
    from headrace.generation.replies import joined, reply_to

    requests = list(batches.requests(model, template, opening, session.prompts or {}, options.max_new_tokens))
    with session.measured(model, "token") as meter, outputs.growing(session.output) as file:
        text.seed(model, session.team.keep_in_step(model, session.seed))
        for batch in batches.in_batches(requests, session.batch_size or BATCH_SIZE):
            with meter.working():
                batches.answer(model, batch, memory, settings)
                meter.add(sum(len(request.answer) for request in batch))
            for request in batch:
                reply = reply_to(template, request.tokens)
                pieces = [piece for token in request.answer for piece in reply.feed(token)] + reply.finish()
                row = {"line": request.line, "prompt": request.prompt, "text": joined(pieces, "content")}
                row |= shared.given(finished=request.finished, reasoning=joined(pieces, "reasoning") or None)
                print(json.dumps(row), file=file, flush=True)  # ASCII, so safe for any terminal or locale.
        if options.max_new_tokens is None and (count := sum(not request.finished for request in requests)):
            terminal.note(f"{count} of {len(requests)} answers were {CUT_OFF}")
