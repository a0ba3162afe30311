"""examples/finetune_lora.py, on a small model."""

import re
import runpy
import sys
from pathlib import Path

from cli.test_cli import SMOL, answer
from transformers import AutoModelForCausalLM, AutoTokenizer


def test_the_example_learns_inside_its_budget_and_its_adapter_runs(tmp_path, monkeypatch, capsys):
    script = str(Path(__file__).parents[1] / "examples" / "finetune_lora.py")
    # A few layers in fp32, since training in bf16 takes a minute on a CPU that has no instructions for it.
    small = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32", num_hidden_layers=6)
    for part in (small, AutoTokenizer.from_pretrained(SMOL)):
        part.save_pretrained(model := str(tmp_path / "model"))
    monkeypatch.setattr(sys, "argv", [script, model, "--steps", "2", "--budget", "150MB", "--output", str(tmp_path)])
    runpy.run_path(script, run_name="__main__")
    printed = capsys.readouterr().out
    first, second = map(float, re.findall(r"loss (\S+)", printed))
    assert second < first
    assert 0 < max(map(float, re.findall(r"(\S+) GB V?RAM", printed))) <= 0.15
    assert answer(model, "Hello", "--max-new-tokens", 2, "--lora", tmp_path).strip()
