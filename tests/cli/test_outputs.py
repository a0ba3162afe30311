"""No output of `headrace run` replaces an input, and a write that fails leaves the old file."""

import os
import sys
from pathlib import Path

import pytest
from cli.test_cli import loads, refusal  # noqa: F401
from huggingface_hub import constants

from headrace.cli import outputs
from headrace.errors import OptionError

VICTIMS = {
    "p.txt": ["m", "--prompts", "p.txt"],
    "in.png": ["m", "--image", "in.png"],
    "mask.png": ["m", "--set", "mask_image=mask.png"],
    "m/model.safetensors": ["m"],
    "m/vae/config.json": ["m/model_index.json"],
    "m/tokenizer.json": ["m/model.safetensors"],
    "m/a.gguf": ["./m:Q4_K_M"],  # On Windows, "m:" is a drive.
    "lora/adapter_config.json": ["m", "--lora", "transformer=lora:0.5"],
    "small/config.json": ["m", "--draft", "small"],
    "other/config.json": ["m", "--config", "other"],
    "denoiser.sft": ["m", "--component", "transformer=denoiser.sft"],
    "hub/models--a--b/snapshots/1/config.json": ["a/b"],
}


@pytest.mark.parametrize("victim", VICTIMS)
def test_no_output_names_an_input(loads, tmp_path, monkeypatch, victim):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for path in map(Path, [*VICTIMS, "m/model_index.json"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("precious")
    os.link(victim, "hard.json")
    spellings = [("-o", victim), ("-o", tmp_path / "m" / ".." / victim), ("--report", "hard.json")]
    if sys.platform == "win32":  # It ignores case, and allows symbolic links to few users.
        spellings.append(("-o", victim.upper()))
    else:
        os.symlink(victim, "soft.json")
        spellings.append(("-o", "soft.json"))
    for flag, name in spellings:
        assert "would overwrite" in refusal(*VICTIMS[victim], flag, name)
    assert not loads and Path(victim).read_text() == "precious"


def test_redirected_input_is_kept_and_earlier_results_are_not(tmp_path, monkeypatch):
    for name in ("model.gguf", "run.json", "out.png", "notes"):
        (tmp_path / name).write_text("old")
    with open(tmp_path / "notes") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        with pytest.raises(OptionError, match="standard input"):
            outputs.Inputs([], []).writable(tmp_path / "notes")
        assert outputs.Inputs([], [str(tmp_path / "model.gguf")]).writable(tmp_path / "run.json")
        assert outputs.Inputs([], [str(tmp_path)]).writable(tmp_path / "out.png")


@pytest.mark.parametrize("linked", [False, True])
def test_a_failed_write_leaves_the_old_file(tmp_path, linked, request):
    path = name = tmp_path / "out.png"
    path.write_text("old")
    path.chmod(0o600)
    if linked:
        request.getfixturevalue("symlinks")
        (name := tmp_path / "link.png").symlink_to(path)
    mode = path.stat().st_mode
    with pytest.raises(OSError), outputs.replacing(name) as partial:
        partial.write_text("half")
        raise OSError
    assert path.read_text() == "old" and len(list(tmp_path.iterdir())) == 1 + linked
    with outputs.replacing(name) as partial:
        partial.write_text("new")
    assert path.read_text() == "new" and name.is_symlink() == linked and path.stat().st_mode == mode


def test_an_interrupt_keeps_the_old_answers_and_the_new(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text("old")
    with pytest.raises(KeyboardInterrupt), outputs.growing(tmp_path / "a.jsonl") as file:
        file.write("new")
        raise KeyboardInterrupt
    old, new = sorted(tmp_path.iterdir())
    assert (old.read_text(), new.read_text()) == ("old", "new") and new.name in capsys.readouterr().err
