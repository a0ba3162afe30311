"""Real processes, on gloo over loopback, against a single one."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import transformers
from cli.test_cli import PLAIN_TEMPLATE, answer, save, tiny_model

import headrace
from headrace.cli import ranks

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs gloo on loopback")

TESTS = Path(__file__).parents[1]
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}
TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")


@pytest.fixture
def environment(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    path = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {**os.environ, **LOOPBACK, "MASTER_PORT": port, "PYTHONPATH": path, "XDG_CACHE_HOME": str(tmp_path)}


def on_two_ranks(environment, folder, *arguments):
    """Each rank's status, output and errors. There is no torchrun here to end a rank that would hang."""
    with ExitStack() as stack:
        processes = []
        for rank in "01":
            own = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
            out, err = (stack.enter_context(open(folder / f"{name}{rank}", "w")) for name in ("out", "err"))
            processes.append(
                subprocess.Popen([sys.executable, *arguments], env=environment | own, stdout=out, stderr=err)
            )
            stack.callback(processes[-1].kill)
        statuses = [process.wait(240) for process in processes]
    return [(statuses[at], *((folder / f"{name}{at}").read_text() for name in ("out", "err"))) for at in (0, 1)]


def test_shards_stages_and_fsdp_and_then_a_rank_that_fails(environment, tmp_path):
    sizes = {"vocab_size": 512, "hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.05}
    tiny_model(**sizes, tie_word_embeddings=True).save_pretrained(tmp_path / "llama")
    tiny_model(**sizes | {"num_attention_heads": 3, "num_key_value_heads": 1}).save_pretrained(tmp_path / "odd")
    tiny_model(transformers.MixtralForCausalLM, **sizes, num_local_experts=4).save_pretrained(tmp_path / "experts")
    transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2)).save_pretrained(
        tmp_path / "gpt2"
    )
    sampling = tiny_model()
    sampling.generation_config.update(do_sample=True, temperature=50.0, max_new_tokens=200, eos_token_id=3)
    save(tmp_path / "sampling", sampling)

    first, second = on_two_ranks(environment, tmp_path, TESTS / "scripts/on_ranks.py", tmp_path)
    assert "all passed" in first[1] and "all passed" in second[1], first[2] + second[2]
    assert first[0] == second[0] == 1
    assert "CheckpointError" in second[2] and "CheckpointError" not in first[2]


def test_a_sampled_chat_under_torchrun_is_that_of_one_process(environment, tmp_path):
    model = tiny_model(hidden_size=256, intermediate_size=512, initializer_range=0.05)
    model.generation_config.update(do_sample=True, max_new_tokens=8)
    arguments = (save(tmp_path / "model", model, PLAIN_TEMPLATE), "--ram", "min", "--seed", 3)
    command = [*TORCHRUN, f"--master-port={environment['MASTER_PORT']}", "-m", "headrace", "run", *map(str, arguments)]
    result = subprocess.run(command, env=environment, input="hi\nmore\n", capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert result.stdout == answer(*arguments, stdin="hi\nmore\n")
    assert result.stderr.count("16 tokens in") == 1


def test_splitting_needs_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # Alone, as on a cluster's login node, this starts no ranks.
    with ranks.joined(None) as team:
        assert not team.options
    with pytest.raises(headrace.OptionError, match="torchrun"):
        headrace.from_pretrained(tmp_path, tp_plan="auto")
    with pytest.raises(headrace.OptionError, match="draft"):
        headrace.from_pretrained(tmp_path, tp_plan="auto", draft="small")
    with pytest.raises(headrace.OptionError, match="one process"):
        headrace.plan(tmp_path, tp_plan="auto")
    assert not torch.distributed.is_initialized()
