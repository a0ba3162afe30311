"""What the command does before it imports torch, and what it never imports."""

import json
import subprocess
import sys

import pytest
from cli.test_cli import save, tiny_model

# Runs each command until it asks for torch, in one interpreter.
BEFORE_TORCH = """
import io, json, sys
from contextlib import redirect_stderr, redirect_stdout
from headrace.cli import main

class NoTorch:
    def find_spec(self, name, *rest):
        if name == "torch":
            sys.exit("torch")

sys.meta_path.insert(0, NoTorch())
for arguments, is_terminal in json.load(sys.stdin):
    sys.argv[1:], out, err = arguments, io.StringIO(), io.StringIO()
    err.isatty = lambda: is_terminal
    try:
        with redirect_stdout(out), redirect_stderr(err):
            main()
    except SystemExit as end:
        print(json.dumps([end.code, out.getvalue(), err.getvalue()]))
"""

# Runs the command, and lists what was imported in an exit handler, such as a library might register.
IMPORTED = """
import atexit, sys
from headrace.cli import main, terminal

terminal.starting = lambda work: atexit.register(lambda: print(*sys.modules, end=""))
main()
"""


def until_torch(commands, folder, is_terminal=True):
    """For each command, its exit status or "torch", its stdout and its stderr."""
    jobs = json.dumps([(command.split(), is_terminal) for command in commands])
    output = subprocess.check_output([sys.executable, "-c", BEFORE_TORCH], input=jobs, text=True, cwd=folder)
    return dict(zip(commands, map(json.loads, output.splitlines()), strict=True))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_alone_gets_a_sign_of_life_before_torch_is_imported(is_terminal, tmp_path):
    (tmp_path / "train.py").touch()
    (tmp_path / "old.png").touch()
    signs = {
        "run owner/model Hello --ram 1GB --vram 0=8GB,1=50% --dtype half --report run.html": "Loading owner/model",
        "run owner/model:Q4_K_M": "Loading owner/model:Q4_K_M",
        "run . cat --steps 4 --storage-dtype transformer=fp8 -o old.png": "Loading .",
        "serve owner/model --port 0": "Loading owner/model",
        "plan owner/model --json --disk-speed 3GB/s": "Reading the headers of owner/model",
        "doctor --json": "Checking this machine",
        "exec train.py": "Starting train.py",
    }
    expected = {command: ["torch", "", f"{sign} ...\n" * is_terminal] for command, sign in signs.items()}
    assert until_torch(signs, tmp_path, is_terminal) == expected


def test_help_and_bad_arguments_need_no_torch(tmp_path):
    loading = {
        "absent.gguf": "no such file",
        "./absent:Q4_K_M": "no such file",
        "model --ram 8XB": "not a size",
        "model --vram 0=8GB,1": "for each GPU",
        "model --vram 0=8GB,1=lots": "not a size",
        "model --headroom min": "not a size",
        "model --reader quick": "not one of",
        "model --dtype fp8": "not one to compute in",
        "model --storage-dtype vae=int3": "not one to hold weights in",
        "model --blocks-to-swap -1": "Invalid value",
    }
    causes = {f"{name} {rest}": cause for name in ("run", "serve", "plan") for rest, cause in loading.items()} | {
        "run model -o absent/out.png": "cannot be written",
        "run model -o out.txt": "must end in",
        "run model --image absent.png": "cannot be read",
        "run model --lora absent.safetensors": "no such file",
        "serve model --cache lots": "not a size",
        "plan model --bus-speed quick": "not a speed",
        "doctor absent": "no such file",
        "exec absent.py": "does not exist",
    }
    ends = until_torch(["--help", *causes], tmp_path)
    assert ends["--help"][0] == 0 and "doctor" in ends["--help"][1]
    for command, cause in causes.items():
        status, out, err = ends[command]
        assert status in (1, 2) and not out and cause in err and " ...\n" not in err, command


def test_a_16_bit_language_model_imports_only_what_it_needs(tmp_path):
    command = [sys.executable, "-c", IMPORTED, "run", save(tmp_path, tiny_model().bfloat16()), "a", "--device=cpu"]
    modules = set(subprocess.check_output([*command, "--max-new-tokens=2"], text=True).splitlines()[-1].split())
    assert "transformers.models.llama.modeling_llama" in modules
    needless = {"diffusers", "peft", "gguf", "llvmlite", "fastapi", "uvicorn", "prompt_toolkit", "imageio"}
    needless |= {"transformers.pipelines", "transformers.trainer", "headrace.redirect", "headrace.server"}
    assert not needless & modules
