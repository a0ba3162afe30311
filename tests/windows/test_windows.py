"""What only Windows does. `make test-windows` runs these under Wine."""

import errno
import gc
import io
import re
import subprocess
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
from cli.test_cli import COMMAND, loads  # noqa: F401
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from server.serving import byte_tokenizer, plain, tiny

from headrace import cli
from headrace.backends import commit
from headrace.cli import messages, terminal

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="it needs Windows")


def test_the_command_streams_a_model_and_pipes_what_the_plain_one_says(tmp_path):
    model, folder = tiny(hidden_size=192, intermediate_size=192, num_hidden_layers=6), tmp_path / "my modèle 上"
    model.save_pretrained(folder)
    byte_tokenizer(None).save_pretrained(folder)
    prompt = "2 * $PATH is 100%PATH% 上"
    expected = plain(model, prompt, 24)
    assert max(expected) > "\xff"  # More than the system's code page holds.
    command = [*COMMAND, "run", folder, prompt, "--device", "cpu", "--ram", "min", "--max-new-tokens", "24"]
    result = subprocess.run(command, input="", capture_output=True, encoding="utf-8")
    assert result.returncode == 0, result.stderr
    assert re.sub(r"\\x(..)", lambda escape: chr(int(escape[1], 16)), result.stdout) == expected + "\n"


@pytest.mark.parametrize("argument", ["*", "?", "$PATH", "%PATH%"])
def test_arguments_are_not_expanded(argument, loads, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").touch()
    monkeypatch.setattr(cli, "gc", Mock(wraps=gc, set_threshold=Mock(), freeze=Mock()))  # They outlast `main`.
    monkeypatch.setattr(sys, "argv", ["headrace", "run", "m", "--keep", argument])
    with pytest.raises(SystemExit):
        cli.main()
    assert loads == [("m", {"keep": [argument]})]


def test_a_closed_pipe_is_known_by_the_error_that_windows_gives(tmp_path, monkeypatch):
    """Wine gives Unix's error, so this one is made up."""
    monkeypatch.setattr(terminal, "_write", Mock(side_effect=OSError(errno.EINVAL, "Invalid argument")))
    with open(tmp_path / "pipe", "w") as pipe, redirect_stdout(pipe):
        with pytest.raises(BrokenPipeError):
            terminal.out("a")
        pipe.write("left in the buffer")
    assert (tmp_path / "pipe").read_text() == ""


@pytest.mark.parametrize("keys", ["one\x1b\rtwo\r/bye\r", "one\x1b\rtwo\r\x04"])
def test_the_keys_that_the_chat_names_work(keys, monkeypatch, capsys):
    monkeypatch.setattr("prompt_toolkit.output.create_output", lambda stream: DummyOutput())
    with create_pipe_input() as keyboard, create_app_session(keyboard):
        keyboard.send_text(keys)
        assert list(iter(messages._typed().__next__, messages.BYE)) == ["one\ntwo"]
    shown = capsys.readouterr().err
    assert "Esc then Enter adds a line" in shown and "/bye ends" in shown and "Ctrl-D" not in shown


def test_a_chat_whose_answers_are_redirected_reads_plain_lines(monkeypatch):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True, buffer=io.BytesIO(b"hi\r\n")))
    with redirect_stdout(io.StringIO()):
        assert list(messages.read()) == ["hi"]


def test_the_commit_limit_and_the_paging_files_are_read(monkeypatch):
    growth = commit.growth
    monkeypatch.setattr(commit, "growth", asked := Mock(return_value=0))
    spare = commit.spare()
    files, ram, size_now = asked.call_args.args
    assert ram == psutil.virtual_memory().total and 0 < spare <= ram + size_now
    assert files[0][1:].lower().startswith(r":\pagefile.sys")
    assert growth(files, ram, 0) > 0


def test_writers_are_kept_out(twins):
    pair = twins(budget="min", reader="direct")
    with pytest.raises(PermissionError):
        pair.path.open("r+b")
    pair.agree()
