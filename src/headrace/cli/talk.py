"""`headrace run` for models that write text: one answer, a chat, or a file of prompts."""

import json
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from headrace.cli import outputs, shared, terminal
from headrace.cli.session import Session
from headrace.errors import OptionError

BATCH_SIZE = 32
_CUT_OFF = "cut off at the length limit, which --max-new-tokens sets."


@dataclass
class TextOptions:
    max_new_tokens: Annotated[int | None, Option(metavar="N", min=1, help="Language models: longest answer.")] = None
    batch_size: Annotated[
        int | None, Option(metavar="N", min=1, help=f"With --prompts: the most at once, {BATCH_SIZE} unless given.")
    ] = None


def talk(model: Any, tokenizer: Any, session: Session, options: TextOptions) -> None:
    from headrace.generation import text

    shared.refuse({"image": session.images, "set": session.settings or None}, "diffusion pipelines")
    if session.prompts:
        _answer_all(model, tokenizer, session, options)
        return
    shared.refuse({"output": session.output}, "diffusion pipelines and --prompts")
    if session.prompt is None and not tokenizer.chat_template:
        raise OptionError(f"{model.name_or_path} is not a chat model, so it needs a prompt: headrace run MODEL PROMPT")
    conversation = text.Conversation(model, tokenizer, options.max_new_tokens)
    with session.measured(model, "token") as meter:
        text.seed(model, session.team.keep_in_step(model, session.seed))
        turns = terminal.turns() if session.prompt is None else iter([session.prompt])
        while (message := session.team.agree(lambda: next(turns, None))) is not None:
            with meter.working():
                finished = conversation.answer(message, on_text=terminal.out, on_tokens=meter.add)
            terminal.out("\n")
            if not finished and options.max_new_tokens is None:
                terminal.note(f"The answer was {_CUT_OFF}")


def _answer_all(model: Any, tokenizer: Any, session: Session, options: TextOptions) -> None:
    from headrace.generation import batches, text

    requests = list(batches.requests(model, tokenizer, session.prompts or {}, options.max_new_tokens))
    with session.measured(model, "token") as meter, outputs.growing(session.output) as file:
        text.seed(model, session.team.keep_in_step(model, session.seed))
        for batch in batches.in_batches(requests, options.batch_size or BATCH_SIZE):
            with meter.working():
                batches.answer(model, batch)
                meter.add(sum(len(request.answer) for request in batch))
            for request in batch:
                answer = tokenizer.decode(request.answer, skip_special_tokens=True)
                row = {"line": request.line, "prompt": request.prompt, "text": answer, "finished": request.finished}
                print(json.dumps(row), file=file, flush=True)  # ASCII, so safe for any terminal or locale.
        if options.max_new_tokens is None and (count := sum(not request.finished for request in requests)):
            terminal.note(f"{count} of {len(requests)} answers were {_CUT_OFF}")
