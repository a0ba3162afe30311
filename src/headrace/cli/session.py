"""What `headrace run` does with a loaded model: one answer, a chat, a file of prompts, or a picture."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import headrace
from headrace.cli import bars, files, terminal
from headrace.cli.meter import Meter
from headrace.cli.ranks import Alone
from headrace.errors import OptionError

_CUT_OFF = "cut off at the length limit, which --max-new-tokens sets."


@dataclass
class Session:
    model: Any
    loras: list[tuple[str, float]]
    seed: int | None
    report: Path | None
    team: Alone

    def talk(self, tokenizer: Any, prompt: str | None, max_new_tokens: int | None) -> None:
        from headrace.generation import text

        if prompt is None and not tokenizer.chat_template:
            name = self.model.name_or_path
            raise OptionError(f"{name} is not a chat model, so it needs a prompt: headrace run MODEL PROMPT")
        conversation = text.Conversation(self.model, tokenizer, max_new_tokens)
        with self._measured("token") as meter:
            text.seed(self.model, self.team.keep_in_step(self.model, self.seed))
            turns = terminal.turns() if prompt is None else iter([prompt])
            while (message := self.team.agree(lambda: next(turns, None))) is not None:
                with meter.working():
                    finished = conversation.answer(message, on_text=terminal.out, on_tokens=meter.add)
                terminal.out("\n")
                if not finished and max_new_tokens is None:
                    terminal.note(f"The answer was {_CUT_OFF}")

    def answer_all(
        self, tokenizer: Any, prompts: dict[int, str], max_new_tokens: int | None, batch_size: int, output: Path | None
    ) -> None:
        from headrace.generation import batches, text

        requests = list(batches.requests(self.model, tokenizer, prompts, max_new_tokens))
        with self._measured("token") as meter, open(output, "w") if output else nullcontext() as file:
            text.seed(self.model, self.team.keep_in_step(self.model, self.seed))
            for batch in batches.in_batches(requests, batch_size):
                with meter.working():
                    batches.answer(self.model, batch)
                    meter.add(sum(len(request.answer) for request in batch))
                for request in batch:
                    answer = tokenizer.decode(request.answer, skip_special_tokens=True)
                    row = {"line": request.line, "prompt": request.prompt, "text": answer, "finished": request.finished}
                    print(json.dumps(row), file=file, flush=True)  # ASCII, so safe for any terminal or locale.
            if max_new_tokens is None and (count := sum(not request.finished for request in requests)):
                terminal.note(f"{count} of {len(requests)} answers were {_CUT_OFF}")

    def draw(self, prompt: str | None, flags: dict[str, Any], output: Path | None) -> None:
        from headrace.generation import images

        job = images.Job(self.model, prompt, self.seed, flags)
        output = output or files.writable(files.unused_name(job.default_suffix))
        job.check_output(output)
        with self._measured("step") as meter:
            with meter.working():
                pictures, steps = job.run()
                meter.add(steps)
            job.save(pictures, output)
            terminal.out(f"{output}\n")

    @contextmanager
    def _measured(self, unit: str) -> Iterator[Meter]:
        """Adds the adapters, and closes the work with its report and its summary."""
        if self.loras:
            from headrace.generation.adapters import add_loras

            with bars.only_downloads():
                add_loras(self.model, self.loras)
        handle: Any = headrace.handle(self.model)
        meter = Meter(handle)
        if self.report:
            with handle.trace() as trace:
                yield meter
            trace.save(self.report)
        else:
            yield meter
        terminal.note(meter.summary(unit))
