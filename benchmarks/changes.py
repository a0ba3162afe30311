"""Saving, merging a LoRA, resizing, releasing and switching components, against the time that their bytes need."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import peft
import torch

import headrace
from benchmarks import machine, subjects
from benchmarks.checks import Check, Settings, main, ms, steady, timed
from benchmarks.spec import MB
from benchmarks.subjects import Reference, Subject

NEAR = 1.5
GRACE = 0.05  # Seconds that any change may take, however few its bytes.
TURN = 6  # Passes of one component before the other's. With four or fewer, they would share the memory instead.


class Trial:
    """The changes to one model. A need is a sum: of reading, of filling new memory or files, and of computing."""

    def __init__(self, subject: Subject, scratch: Path) -> None:
        self.subject, self.scratch, self.nbytes = subject, scratch, subject.model.nbytes
        self.prepare = partial(subject.inputs.small, device="cpu")
        self.reference = Reference(subject, subject.inputs.small)
        self.compute, _ = steady(self.reference.step, 3)
        self.reading = 1 / subject.bandwidth()  # These three are seconds for each byte.
        self.writing = timed(partial(self.reference.model.save_pretrained, scratch / "plain"))[0] / self.nbytes
        shutil.rmtree(scratch / "plain")
        zeros = torch.zeros(1, dtype=torch.uint8).expand(self.nbytes)
        self.loading = self.reading + timed(partial(machine.copy_to, "cpu", zeros))[0] / self.nbytes

    def check(self, change: str, seconds: float, need: float, outputs: list[torch.Tensor] | bool) -> Check:
        return Check(
            f"{self.subject.name}, {change}",
            f"{ms(seconds)}, needs {ms(need)}",
            f"{NEAR}× that, plus {GRACE * 1000:.0f} ms",
            seconds <= NEAR * need + GRACE,
            outputs if isinstance(outputs, bool) else self.reference.matches(outputs),
        )

    def save(self) -> Iterator[Check]:
        model, folder = self.subject.offloaded(self.nbytes // 3), self.scratch / "saved"
        machine.drop_cache(self.subject.model.files)
        seconds, _ = timed(partial(model.save_pretrained, folder))
        saved = replace(self.subject, model=replace(self.subject.model, folder=folder))
        need = self.nbytes * 2 / 3 * self.reading + self.nbytes * self.writing
        yield self.check("saving", seconds, need, same_weights(saved.plain(), self.subject.plain()))

    def merge(self) -> Iterator[Check]:
        plain, model = with_lora(self.subject.plain()), self.subject.offloaded(self.nbytes // 3, spill_dir=self.scratch)
        layers = [each for each in plain.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]
        edited = sum(layer.weight.nbytes for layer in layers)
        compute, plain = timed(plain.merge_and_unload)
        machine.drop_cache(self.subject.model.files)
        seconds, model = timed(with_lora(model).merge_and_unload)
        need = compute + edited * 2 / 3 * (self.reading + self.writing)
        yield self.check("merging a LoRA", seconds, need, same_weights(model, plain))

    def resize_and_release(self) -> Iterator[Check]:
        """Each is timed with the pass after it, since it may leave work to that."""
        third, whole = self.nbytes // 3, self.nbytes + MB
        model = self.subject.offloaded(third)
        step, handle = self.prepare(model), headrace.handle(model)
        streaming, _ = steady(step, 3)
        for change, work, need in [
            ("growing to fit", partial(handle.resize, ram=whole), (whole - third) * self.loading + self.compute),
            ("release and resuming", handle.release, whole * self.loading + self.compute),
            ("shrinking to a third", partial(handle.resize, ram=third), streaming),
        ]:
            seconds, output = timed(lambda work=work: (work(), step())[1])
            yield self.check(change, seconds, need, [output])

    def switch(self) -> Iterator[Check]:
        """Two copies take turns in the room for one."""
        pair = {name: self.subject.offloaded("min") for name in "ab"}
        headrace.offload(pair, device="cpu", ram=self.nbytes + MB)
        steps = [self.prepare(model) for model in pair.values()]
        seconds, outputs = steady(lambda: [step() for step in steps for _ in range(TURN)], 1)
        need = self.reference.nbytes * self.loading + TURN * self.compute
        yield self.check(f"switching, with {TURN} passes", seconds / 2, need, outputs[0])


def with_lora(model: torch.nn.Module) -> peft.PeftModel:
    """On every square matrix, which takes in attention's."""
    linear = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    names = [name for name, each in linear.items() if each.in_features == each.out_features] or list(linear)
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=names, init_lora_weights=False))


def same_weights(model: torch.nn.Module, plain: torch.nn.Module) -> bool:
    ours, theirs = model.state_dict(), plain.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in theirs)


def checks(settings: Settings) -> Iterator[Check]:
    for subject in list(subjects.real(settings)) * settings.rounds:
        with tempfile.TemporaryDirectory(dir=settings.dir) as scratch:
            trial = Trial(subject, Path(scratch))
            for change in trial.resize_and_release, trial.switch, trial.merge, trial.save:
                yield from change()


if __name__ == "__main__":
    main("changes", checks)
