"""What tests/test_ranks.py runs on every rank: all the checks in one launch, as starting ranks takes seconds."""

import contextlib
import copy
import io
import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from doc_examples import examples_in
from helpers import LAYER, WIDTH, Net, same, save, size_of
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, SplitPoint, pipeline
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from typer.testing import CliRunner

import headrace
from headrace.cli import app
from headrace.tensors.shards import local_of

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def whole(state):
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in state.items()}


def saved(model):
    return save(model, FOLDER / f"{type(model).__name__}-{RANK}-{os.urandom(4).hex()}.safetensors")


class Language(nn.Module):
    """Its vocabulary does not divide, its head is tied, and one matrix is on every rank."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(1001, 256), nn.Linear(256, 256)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256)) for _ in range(6)
        )
        self.head = nn.Linear(256, 1001, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.mix(self.embed(tokens))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x) / 16


def split(model):
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "mix": ColwiseParallel(output_layouts=Replicate()),
        "blocks.*.0": ColwiseParallel(),
        "blocks.*.2": RowwiseParallel(),
        "head": ColwiseParallel(use_local_output=False),
    }
    parallelize_module(model, MESH, plan)
    model.head.weight = model.embed.weight
    return model


def sharded(loaded=False, **options):
    plain = Language()
    options = {"ram": "min", "device": "cpu", **options}
    if loaded:
        model = split(copy.deepcopy(plain))
        return plain, model, headrace.offload(model, **options)
    with headrace.empty_weights():
        model = Language()
    state = {name: each for name, each in plain.state_dict().items() if name != "head.weight"}
    return plain, model, headrace.offload(split(model), checkpoint=saved(state), **options)


@torch.no_grad()
def agree(model, plain, times=2, tolerance=1e-4):
    for _ in range(times):
        tokens = torch.randint(1001, (2, 5))
        close(model(tokens).full_tensor(), plain(tokens), tolerance)


def read_in_a_pass(model, plain, handle):
    agree(model, plain, 3)
    before = handle.stats().bytes_read
    agree(model, plain, 10)
    return (handle.stats().bytes_read - before) / 10


@check
def a_rank_streams_only_its_shards():
    for loaded in (False, True):
        plain, model, handle = sharded(loaded)
        assert 0.4 * size_of(plain) < read_in_a_pass(model, plain, handle) < 0.62 * size_of(plain)
        assert handle.stats().peak_ram_bytes <= handle.plan.budgets["ram"] < size_of(plain) / 4
        assert model.head.weight is model.embed.weight
        assert isinstance(model.head.weight, DTensor) and isinstance(model.head.weight, nn.Parameter)
        with torch.inference_mode():
            agree(model, plain)


@check
def only_scattered_shards_are_spilled_and_only_once():
    plain, model, handle = sharded()
    agree(model, plain, 3)
    assert handle.stats().bytes_spilled == sum(block[2].weight.nbytes for block in plain.blocks) / 2


@check
def shards_that_stay_are_not_spilled_and_bad_arguments_are_named():
    for options in ({}, {"dtype": "bf16"}, {"storage_dtype": "fp8"}):
        model = headrace.from_pretrained(FOLDER / "llama", tp_plan="auto", ram="1GB", **options)
        assert headrace.handle(model).stats().bytes_spilled == 0
    for name, value in (("tp_plan", False), ("tp_size", 3), ("distributed_config", {"tp_szie": 2})):
        with pytest.raises(headrace.OptionError, match=name):
            headrace.from_pretrained(FOLDER / "llama", **{name: value})


@check
def state_dict_resize_and_remove():
    plain, model, handle = sharded()
    same(whole(model.state_dict()), dict(plain.state_dict()))
    torch.save(model.state_dict(), file := io.BytesIO())
    same(whole(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), dict(plain.state_dict()))
    handle.resize(ram="100MB")
    assert read_in_a_pass(model, plain, handle) == 0
    handle.resize(ram="min")
    assert read_in_a_pass(model, plain, handle) > 0
    handle.remove()
    assert {type(each.detach().to_local()) for each in model.parameters()} == {torch.Tensor}
    agree(model, plain)


@check
def edits_and_a_second_offload():
    plain, model, _ = sharded()
    other = split(copy.deepcopy(plain := Language()))
    model.load_state_dict(other.state_dict())
    agree(model, plain)
    handle = headrace.offload(model, checkpoint=(plain := Language()).state_dict(), ram="min", device="cpu")
    assert read_in_a_pass(model, plain, handle) < 0.62 * size_of(plain)
    assert headrace.offload(model, ram="2MB", device="cpu") is handle
    agree(model, plain)


@check
def dtypes():
    for loaded in (False, True):
        plain, model, handle = sharded(loaded, dtype=torch.float64)
        assert read_in_a_pass(model, plain.double(), handle) < 0.62 * size_of(plain)
    agree(model.float(), plain.float())


@check
def storage_dtype():
    plain, model, handle = sharded(storage_dtype="bf16")
    agree(model, plain, tolerance=0.05)
    assert sum(handle.plan.bytes_by_tier().values()) < 0.33 * size_of(plain)


@check
def training():
    plain, model, _ = sharded()
    tokens, optimizers = torch.randint(1001, (2, 5)), [torch.optim.SGD(m.parameters(), 0.01) for m in (model, plain)]
    model(tokens).full_tensor().square().mean().backward()
    plain(tokens).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
    close(whole(model.state_dict()), dict(plain.state_dict()))
    agree(model, plain)


@check
def replicated_weights_and_refusals():
    plain = nn.Linear(256, 256, bias=False)
    model = nn.Linear(256, 256, bias=False, device="meta")
    model.weight = nn.Parameter(distribute_tensor(model.weight, MESH, [Replicate()]))
    with pytest.raises(headrace.CheckpointError, match="has no values"):
        headrace.offload(model)
    with pytest.raises(headrace.CheckpointError, match="size mismatch"):
        headrace.offload(model, checkpoint={"weight": torch.ones(128, 256)})
    headrace.offload(model, checkpoint={}, strict=False, device="cpu")
    with pytest.raises(headrace.CheckpointError, match="has no value"):
        model.weight.sum()
    headrace.offload(model, checkpoint=saved(plain), device="cpu")
    same(model.weight.to_local().detach(), plain.weight.detach())


@check
def transformers_models():
    tokens = torch.randint(100, (2, 7))
    for name in ("llama", "odd", "experts"):
        plain = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / name)
        with mock.patch("transformers.modeling_utils.caching_allocator_warmup", side_effect=MemoryError):
            model = headrace.from_pretrained(FOLDER / name, tp_plan="auto", ram="min")
        handle = headrace.handle(model)
        with torch.no_grad():
            close(model(tokens).logits, plain(tokens).logits)
        same(model.generate(tokens, max_new_tokens=4), plain.generate(tokens, max_new_tokens=4))
        assert 0 < handle.plan.disk_bytes_per_pass < 0.6 * size_of(plain)
        assert sum(local_of(each).nbytes for each in model.parameters()) < 0.6 * size_of(plain)
        assert handle.stats().peak_ram_bytes <= handle.plan.budgets["ram"]
        if name != "experts" or torch.__version__ >= "2.13":  # torch 2.11 cannot gather interleaved shards.
            close(whole(model.state_dict()), dict(plain.state_dict()))
    with pytest.raises(headrace.HeadraceError, match="GPT2LMHeadModel cannot be split"):
        headrace.from_pretrained(FOLDER / "gpt2", tp_plan="auto")


@check
def the_command_answers_once_and_samples_alike_without_a_seed():
    torch.manual_seed(RANK)  # Ranks that sampled differently would stop at different tokens.
    with mock.patch.object(distributed, "destroy_process_group"):
        arguments = ["run", str(FOLDER / "sampling"), "--prompts=-", "--batch-size=1"]
        result = CliRunner().invoke(app, arguments, input="" if RANK else "abc\nz\n", catch_exceptions=False)
        refused = CliRunner().invoke(app, [*arguments, "--draft=small"])
    assert result.exit_code == 0, result.stderr
    assert [json.loads(line)["prompt"] for line in result.stdout.splitlines()] == ([] if RANK else ["abc", "z"])
    assert "--draft is for one process" in refused.stderr


@check
def fsdp_and_hsdp_are_left_to_themselves():
    for mesh in (MESH, init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))):
        plain = {"encoder": Net(), "transformer": Net(2), "decoder": Net()}
        parts, x = copy.deepcopy(plain), torch.randn(3, WIDTH)
        for module in (*parts["transformer"].layers, parts["transformer"]):
            fully_shard(module, mesh=mesh)
        with pytest.raises(headrace.HeadraceError, match="FSDP"):
            headrace.offload(parts, checkpoint={"transformer": plain["transformer"].state_dict()})
        handle = headrace.offload(parts, ram=8 * LAYER, device="cpu")
        for grad in (False, False, True):
            with torch.set_grad_enabled(grad):
                results = [nn.Sequential(*each.values())(x) for each in (parts, plain)]
                close(*results)
        for result in results:
            result.sum().backward()
        close(parts["transformer"].head.weight.grad.full_tensor(), plain["transformer"].head.weight.grad)
        assert handle.stats().bytes_read and handle.stats().peak_ram_bytes <= 8 * LAYER
        handle.remove()


def run_stage(stage, plain, handle):
    x, schedule = torch.randn(4, WIDTH), ScheduleGPipe(stage, 2)
    with torch.no_grad():
        for _ in range(2):
            result = schedule.step(*([] if RANK else [x]))
            assert not RANK or torch.allclose(result, plain(x), atol=1e-4)
    assert sum(handle.plan.bytes_by_tier().values()) < 0.6 * size_of(plain)
    assert handle.stats().bytes_read and handle.stats().peak_ram_bytes <= 4 * LAYER


@check
def a_stage_from_the_whole_checkpoint():
    plain = Net()
    with headrace.empty_weights():
        model = Net()
    for at in range(4) if RANK else range(4, 8):
        model.layers[at] = nn.Identity()
    model.head = model.head if RANK else nn.Identity()
    stage = PipelineStage(model, RANK, 2, torch.device("cpu"))
    with pytest.raises(headrace.CheckpointError, match="lacks"):
        headrace.offload(stage, checkpoint={})
    run_stage(stage, plain, headrace.offload(stage, checkpoint=saved(plain), ram=4 * LAYER, device="cpu"))


@check
def a_traced_stage():
    plain = Net()
    with headrace.empty_weights():
        model = Net()
    pipe = pipeline(model, (torch.empty(2, WIDTH, device="meta"),), split_spec={"layers.4": SplitPoint.BEGINNING})
    module = pipe.get_stage_module(RANK)
    handle = headrace.offload(module, checkpoint=saved(plain), strict=False, ram=4 * LAYER, device="cpu")
    run_stage(pipe.build_stage(RANK, torch.device("cpu")), plain, handle)


@check
def collectives_write_to_streamed_weights():
    def gather(weight):
        distributed.all_gather([weight, torch.empty_like(weight)], weight.clone())

    def later(weight):
        distributed.all_reduce(weight.data, async_op=True).wait()

    for collective in (lambda weight: distributed.broadcast(weight, 0), distributed.all_reduce, gather, later):
        torch.manual_seed(RANK)
        plain = Net()
        handle = headrace.offload(model := copy.deepcopy(plain), ram=4 * LAYER, device="cpu")
        with torch.no_grad():
            for weight in (*model.parameters(), *plain.parameters()):
                collective(weight)
            handle.release()
            same(model(x := torch.randn(2, WIDTH)), plain(x))


@check
def a_renumbered_stage_is_refused_and_stages_may_share_a_budget():
    plain = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(8)))
    renumbered, kept = (
        PipelineStage(copy.deepcopy(part), RANK, 2, torch.device("cpu"))
        for part in (nn.Sequential(*list(plain)[4:]), plain[4:])
    )
    with pytest.raises(headrace.CheckpointError, match="from 0") if RANK else contextlib.nullcontext():
        headrace.offload(renumbered, checkpoint=saved(plain), device="cpu")
    headrace.offload({"a": kept, "b": Net()}, checkpoint={"a": saved(plain)}, ram="min", device="cpu")
    assert headrace.handle(kept)
    same(kept.submod(x := torch.randn(2, WIDTH)), plain[4:](x))


@check
def the_examples_in_the_docs():
    names, page = {}, (Path(__file__).parents[2] / "docs/ranks.md").read_text("utf-8")
    with contextlib.chdir(FOLDER):
        for example in examples_in(page):
            if example.is_python:
                exec(example.text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "llama"), names)
    assert isinstance(names["model"].model.layers[0].mlp.up_proj.weight, DTensor)
    with torch.no_grad():
        expected = names["net"](torch.ones(8, 512))
    if RANK == 1:
        close(names["output"], expected)


def a_failing_rank_ends_the_other():
    """Rank 1's checkpoint is cut short in the middle of the work."""
    plain, model, _ = sharded()
    agree(model, plain)
    for path in FOLDER.glob("dict-1-*") if RANK else ():
        os.truncate(path, 100)
    agree(model, plain)


distributed.init_process_group("gloo")
MESH = init_device_mesh("cpu", (2,))
for function in CHECKS:
    torch.manual_seed(0)
    function()
    print(function.__name__, flush=True)
print("all passed", flush=True)
torch.manual_seed(0)
a_failing_rank_ends_the_other()
