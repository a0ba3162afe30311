"""`headrace exec`, and the parts of the redirect that do not depend on its target."""

import subprocess
import sys

import pytest
import torch
from helpers import same
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from typer.testing import CliRunner

import headrace
from headrace.cli import app

SCRIPT = """
import os, sys, threading, torch
from beside import CODE

def late():
    threading.main_thread().join()
    print(torch.ones(1).cuda().device)

print(__name__, sys.argv[1:], os.environ["PYTORCH_ENABLE_MPS_FALLBACK"])
threading.Thread(target=late).start()
sys.exit(CODE)
"""


def test_a_script_runs_as_python_would_run_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "beside.py").write_text("CODE = 7")
    command = [sys.executable, "-m", "headrace", "exec", "--to", "cpu", tmp_path / "script.py", "--to", "x", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (7, "__main__ ['--to', 'x', '--help'] 1\ncpu\n"), result.stderr


@pytest.mark.parametrize(("args", "message"), [(["absent.py"], "absent.py"), (["--to", "tpu", __file__], "'tpu'")])
def test_bad_arguments_are_named(args, message, monkeypatch):
    monkeypatch.setenv("PYTORCH_ENABLE_MPS_FALLBACK", "0")
    result = CliRunner().invoke(app, ["exec", *args])
    assert result.exit_code and message in result.output


def test_with_real_cuda_auto_changes_nothing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    before = dict(vars(torch.cuda))
    with headrace.redirect_cuda() as device:
        assert device.type == torch.device("cuda").type == "cuda"
        assert vars(torch.cuda) == before
    with pytest.raises(headrace.OptionError, match="CUDA itself"), headrace.redirect_cuda("cuda"):
        pass


def test_libraries_with_their_own_code_for_the_target_hear_the_truth():
    def ask(module):
        return eval("torch.cuda.is_available()", {"torch": torch, "__name__": module})

    truth = torch.cuda.is_available()
    with headrace.redirect_cuda("cpu"):
        assert (ask("__main__"), ask("transformers.utils"), ask("torch.optim")) == (True, truth, truth)
        if not truth:
            with pytest.raises((AssertionError, RuntimeError)):
                eval("torch.cuda.get_device_properties(0)", {"torch": torch, "__name__": "torch._inductor"})


def test_compile_works_or_runs_eagerly():
    def function(x):
        return x.cuda().sin() + torch.ones(2, device="cuda")

    def broken(graph, inputs):
        raise RuntimeError("There is no compiler here")

    graphs, x = [], torch.ones(2)
    with headrace.redirect_cuda("cpu"):
        same(torch.compile(function, backend=broken, fullgraph=True)(x), x.sin() + 1)
        torch.compiler.reset()
        compiled = torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph)
        for _ in range(3):
            same(compiled(x), x.sin() + 1)
    assert len(graphs) == 1
    with pytest.raises(Exception, match="no compiler"):
        torch.compile(lambda x: x.cos(), backend=broken)(x)


SPAWNS = """
import atexit, pickle, torch

ONE = torch.ones(1).cuda()

def work(rank):
    print(ONE.cuda(rank).item(), flush=True)

if __name__ == "__main__":
    atexit.register(lambda: print(pickle.loads(pickle.dumps(work)) is work))
    torch.multiprocessing.spawn(work)
    input()
"""


def test_children_exit_handlers_and_errors_of_a_script(tmp_path):
    (tmp_path / "script.py").write_text(SPAWNS)
    command = [sys.executable, "-m", "headrace", "exec", "--to", "cpu", tmp_path / "script.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, input="")
    assert (result.returncode, result.stdout) == (1, "1.0\nTrue\n"), result.stderr
    assert "EOFError" in result.stderr and "Handover" not in result.stderr


def test_autocast_follows_cudas_rules():
    """The dtypes are those in torch's "CUDA op-specific behavior" lists."""
    x, full = torch.full((300,), 300.0).half(), torch.ones(300)
    with headrace.redirect_cuda("cpu"), torch.autocast("cuda"):
        assert x.sum().item() == x.cumsum(0)[-1].item() == (x**2).mean().item() == 90_000
        wide = [x.exp(), 2**x, x.softmax(0), x.norm(), functional.layer_norm(x, (300,)), x.dot(full)]
        wide += [functional.normalize(x, dim=0), functional.rms_norm(x, (300,), full)]
        assert {each.dtype for each in wide} == {torch.float32}
        narrow = [x.sum(dtype=torch.half), x.softmax(0, torch.half), x + x, full[None].mv(full)]
        narrow += [torch.nn.LSTM(300, 2)(x[None])[0], torch.nn.GRU(300, 2)(full[None])[0]]
        assert {each.dtype for each in narrow} == {torch.float16}
        assert (x.double().sum().dtype, x.int().sum().dtype) == (torch.float64, torch.int64)
        with torch.autocast("cuda", dtype=torch.float32):
            assert functional.linear(x, full[None]).item() == 90_000
        leaf = x.clone().requires_grad_()
        leaf.pow(2).sum().backward()
        same(leaf.grad, 2 * x)
    with torch.autocast("cpu", dtype=torch.float16):
        assert x.sum().isinf()


@pytest.mark.parametrize("kernel", ["EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "FLASH_ATTENTION"])
def test_any_of_cudas_attention_kernels_may_be_chosen(kernel):
    x = torch.ones(1, 2, 4, 8)
    with headrace.redirect_cuda("cpu"), sdpa_kernel(getattr(SDPBackend, kernel)):
        torch.testing.assert_close(functional.scaled_dot_product_attention(x, x, x), x)
        assert functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5).shape == x.shape


def test_the_cpu_answers_for_the_accelerator_and_the_default_type_is_undone():
    with headrace.redirect_cuda("cpu"):
        torch.accelerator.synchronize()
        torch.cuda.default_generators[torch.accelerator.current_device_index()].manual_seed(9)
        assert torch.cuda.initial_seed() == 9
        torch.set_default_tensor_type("torch.cuda.HalfTensor")
        assert torch.ones(1).dtype == torch.float16
    assert torch.ones(1).dtype == torch.float32
