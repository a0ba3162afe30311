"""Every example in the docs runs as it is written, offline, on the tiny models of `doc_stand_ins`.

A page's examples run in order, in one folder and one namespace. A new model or file needs an entry in `BUILDERS`.
"""

import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import doc_stand_ins
import huggingface_hub.constants
import pytest
import torch
from diffusers import DiffusionPipeline
from doc_examples import examples_in
from helpers import Net
from typer.testing import CliRunner

import headrace
from headrace.cli import app
from headrace.insight import speeds

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

PAGES_NOT_RUN = {
    "server.md": "it needs a server beside its client, so server/test_api.py runs it",
    "ranks.md": "it needs several processes, so test_ranks.py runs it",
    "platforms.md": "it needs two GPUs, so gpu/test_second_gpu.py runs it",
}
COMMANDS_NOT_RUN = {
    "pip install ": "it needs the network, and changes the environment",
    "make ": "it installs, and runs these tests",
    "python -m benchmarks": "it takes minutes, and real models",
    "torchrun ": "it starts several processes, and has tests of its own",
}
OUTCOMES = {
    "README.md": lambda names, printed: (
        names["tokens"].shape == (1, names["inputs"].input_ids.shape[1] + 8)
        and len(names["frames"]) > 1
        and headrace.handle(names["net"])
    ),
    "llms.md": lambda names, printed: len(Path("answers.jsonl").read_text().splitlines()) == 2,
    "diffusion.md": lambda names, printed: len(names["frames"]) > 1 and names["frames"].std() > 0,
    "modules.md": lambda names, printed: "A pass reads" in printed and headrace.handle(names["net"]) is None,
    "memory.md": lambda names, printed: "<svg" in Path("run.html").read_text("utf-8"),
    "redirect.md": lambda names, printed: names["model"].head.weight.device.type == names["device"].type,
}
"""What is true after a page, besides what is checked of every example."""


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    return doc_stand_ins.build_all(tmp_path_factory.mktemp("stand-ins"))


@pytest.fixture
def run_page(stand_ins, tmp_path, monkeypatch):
    """Runs a page's text, and returns the names that it leaves."""
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(speeds, "STRETCH", 1 << 20)
    monkeypatch.setattr(sys, "argv", [])

    def run(text, title="page.md"):
        names = {"headrace": headrace, "torch": torch, "Net": Net}  # What a page may take for granted.
        for example in examples_in(text):
            try:
                if example.is_python:
                    run_python(example, title, names)
                elif not example.text.startswith(tuple(COMMANDS_NOT_RUN)):
                    run_command(example.words)
            except Exception as error:
                error.add_note(f"{title}:{example.line}: {example.text}")
                raise
        return names

    return run


def run_python(example, title, names):
    exec(compile("\n" * (example.line - 1) + example.text, title, "exec"), names)
    # Loading is lazy, so it proves little until the weights are read.
    for value in list(names.values()):
        for module in value.components.values() if isinstance(value, DiffusionPipeline) else [value]:
            if isinstance(module, torch.nn.Module) and headrace.handle(module):
                assert all(weight.isfinite().all() for weight in module.parameters())


def run_command(words):
    match words:
        case ["headrace", "exec", *_] if "--help" not in words:  # It takes over its process.
            result = subprocess.run([sys.executable, "-m", *words], capture_output=True, text=True, timeout=120)
            assert result.returncode == 0 and result.stdout, result.stderr
        case ["headrace", "serve", *arguments] if "--help" not in words:  # It gets ready, and then ends.
            with mock.patch("headrace.server.service.Service.run"):
                result = CliRunner().invoke(app, ["serve", *arguments, "--port", "0"], catch_exceptions=False)
            assert result.exit_code == 0 and "Serving" in result.stderr, result.output
        case [*command, "<", _]:
            run_command(command)
        case ["headrace", *arguments]:
            result = CliRunner().invoke(app, arguments, input="hello\n", catch_exceptions=False)
            assert result.exit_code == 0, result.output
            written = [Path(words[at + 1]) for at, word in enumerate(words) if word in ("-o", "--report")]
            assert all(path.stat().st_size for path in written) and (written or result.stdout.strip())
            assert "--json" not in words or json.loads(result.stdout)
        case ["python", script, *arguments] if script.endswith(".py"):
            sys.argv = [script, *arguments]
            runpy.run_path(script, run_name="__main__")
        case _:
            raise ValueError("there is no way to run this command, and it is not in COMMANDS_NOT_RUN")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, run_page, capsys):
    if page.name in PAGES_NOT_RUN:
        pytest.skip(PAGES_NOT_RUN[page.name])
    names = run_page(page.read_text("utf-8"), str(page))
    if page.name in OUTCOMES:
        assert OUTCOMES[page.name](names, capsys.readouterr().out)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```python\nheadrace.from_pretrained('MODEL', rma='1GB')\n```", "rma"),
        ("- In a list:\n  ```py\n  headrace.offload(undefined)\n  ```", "undefined"),
        ("```python\nheadrace.from_pretrained('distilbert/distilgpt2')\n```", "not a folder here"),
        ("```bash\n# A comment\nheadrace plan MODEL \\\n  --rma 1GB\n```", "--rma"),
        ("Try `headrace pln MODEL`.", "pln"),
        ("```\nhedrace doctor\n```", "no way to run"),
        ("```pycon\n>>> 1\n```", "no way to run"),
    ],
)
def test_a_wrong_example_fails(run_page, text, cause):
    with pytest.raises(Exception) as caught:
        run_page(text)
    assert cause in str(caught.value)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    for page in (*PAGES, ROOT / "CHANGELOG.md", ROOT / "benchmarks" / "README.md"):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{page.name}: {file}#{anchor}"
