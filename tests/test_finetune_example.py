"""examples/finetune_lora.py, on a small model."""

import re
import runpy
import sys
from pathlib import Path

from cli.test_cli import SMOL, answer


def test_the_example_learns_inside_its_budget_and_its_adapter_runs(tmp_path, monkeypatch, capsys):
    script = str(Path(__file__).parents[1] / "examples" / "finetune_lora.py")
    monkeypatch.setattr(sys, "argv", [script, SMOL, "--steps", "2", "--budget", "150MB", "--output", str(tmp_path)])
    runpy.run_path(script, run_name="__main__")
    printed = capsys.readouterr().out
    first, second = map(float, re.findall(r"loss (\S+)", printed))
    assert second < first
    assert 0 < max(map(float, re.findall(r"(\S+) GB V?RAM", printed))) <= 0.15
    assert answer(SMOL, "Hello", "--max-new-tokens", 2, "--lora", tmp_path).strip()
