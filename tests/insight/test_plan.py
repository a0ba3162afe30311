"""`plan` and `doctor`."""

import gc
import json
import os
import shutil
import sys

import huggingface_hub
import pytest
import torch
import transformers
from helpers import budgets
from typer.testing import CliRunner

import headrace
from headrace.cli import app
from headrace.insight import doctor, speeds
from headrace.tensors.file import File
from headrace.transfer.reader import Reader

SIZES = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
MB = 10**6


@pytest.fixture(autouse=True)
def _short_measurements(monkeypatch):
    monkeypatch.setattr(speeds, "STRETCH", 1 << 20)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, intermediate_size=512))
    model.save_pretrained(folder := tmp_path_factory.mktemp("llama"), max_shard_size="4MB")
    return folder


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_the_forecast_is_the_plan_that_runs(llama, device):
    options = budgets(device, 4 * MB)
    plan, model = headrace.plan(llama, **options), headrace.from_pretrained(llama, **options)
    handle, ids = headrace.handle(model), torch.tensor([[1]], device=device)
    assert isinstance(plan, headrace.Plan) and (plan.tiers, plan.rings) == (handle.plan.tiers, handle.plan.rings)
    with torch.no_grad():
        marks = [(model(ids), handle.stats())[1] for _ in range(8)]
    assert (marks[7].bytes_read - marks[2].bytes_read) / 5 == pytest.approx(plan.disk_bytes_per_pass, rel=0.05)
    assert (marks[7].bytes_to_device - marks[2].bytes_to_device) / 5 == pytest.approx(plan.bus_bytes_per_pass, rel=0.05)
    assert plan.transfer_seconds_per_pass > 0 and {each.origin for each in plan.links.values()} == {"measured"}


def test_no_weight_is_read(llama, monkeypatch):
    sizes, read = [], File.read_into
    monkeypatch.setattr(File, "read_into", lambda file, out, at: (sizes.append(len(out)), read(file, out, at)))
    monkeypatch.delattr(Reader, "read")
    plan = headrace.plan(llama, device="cpu", ram="4MB", disk_speed="2 GB/s")
    assert sum(sizes) < 64 << 10 and plan.transfer_seconds_per_pass == plan.disk_bytes_per_pass / 2e9
    reads = [cost.disk_bytes_per_pass for cost in plan.what_if.values()]
    assert plan.disk_bytes_per_pass > reads[0] > reads[1] and "storage_dtype=fp8" in plan.what_if


@pytest.mark.parametrize(
    ("ram", "bus", "limit"), [("3MB", "10GB", "disk"), ("3MB", "1MB", "bus"), ("9TB", "1GB", "bus")]
)
def test_another_machines_figures(llama, ram, bus, limit):
    flags = ("plan", llama, "--vram", "4MB", "--ram", ram, "--disk-speed", "1GB/s", "--bus-speed", bus)
    answer = json.loads(command(*flags, "--json").stdout)
    assert answer["limit"] == limit and answer["bytes_in_use"]["vram"] <= answer["budgets"]["vram"] == 4 * MB
    speed = answer["links"][limit]["bytes_a_second"]
    assert answer["transfer_seconds_per_pass"] == answer[f"{limit}_bytes_per_pass"] / speed
    assert (answer["disk_bytes_per_pass"] == 0) == (ram == "9TB") == (answer["budgets"]["ram"] == 9 * 10**12)
    assert f"the {limit} limits it" in command(*flags).stdout


def test_more_memory_is_offered_only_until_the_model_fits(llama):
    plan = headrace.plan(llama, device="cpu", ram="9MB", disk_speed="1MB/s")
    assert [name for name in plan.what_if if name.startswith("ram")] == ["ram=13.5 MB"]
    assert "Buffers for streaming take" in str(plan) and "1 MB/s" in str(plan)
    swapped = headrace.plan(llama, device="cpu", ram="1GB", blocks_to_swap=2, disk_speed="1GB/s")
    assert list(swapped.what_if) == ["storage_dtype=fp8"]


def test_a_model_that_fits_moves_nothing(llama):
    plan = headrace.plan(llama, device="cpu", ram="1GB")
    assert (plan.limit, plan.transfer_seconds_per_pass, plan.what_if, plan.links) == ("compute", 0, {}, {})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--ram", "1kB"), "smallest that works"),
        (("--disk-speed", "3.5"), "3.5GB/s"),
        (("--bus-speed", "fast"), "3.5GB/s"),
        (("--keep", "nope"), "nope"),
    ],
)
def test_bad_figures_are_refused(llama, flags, words):
    result = command("plan", llama, *flags)
    assert result.exit_code == 1 and words in result.stderr


def test_experts_count_by_the_configs_share_and_are_reported_by_table(tmp_path):
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=4, intermediate_size=64, num_experts_per_tok=3)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    plan, model = (load(tmp_path, device="cpu", ram="min") for load in (headrace.plan, headrace.from_pretrained))
    handle = headrace.handle(model)
    with torch.no_grad(), handle.trace() as trace:
        marks = [(model(torch.tensor([[token]])), handle.stats())[1] for token in range(7)]
    assert (marks[6].bytes_read - marks[1].bytes_read) / 5 == pytest.approx(plan.disk_bytes_per_pass, rel=0.05)
    assert plan.bytes_used_per_pass == pytest.approx(plan.disk_bytes_per_pass, rel=0.2)
    assert 0 < plan.tokens_per_second < 1 / plan.transfer_seconds_per_pass
    assert f"{plan.tokens_per_second:.1f} tokens/s" in str(plan) and "equally likely" in str(plan)
    stats, table = marks[-1], "model.layers.0.mlp.experts.down_proj"
    assert sum(stats.bytes_by_module[table].values()) == model.get_parameter(table).nbytes
    assert stats.blocks[table].bytes_read and not any(name.startswith(f"{table}.") for name in stats.blocks)
    trace.save(tmp_path / "run.html")
    assert table in (page := (tmp_path / "run.html").read_text()) and f"{table}.0" not in page


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    diffusers, folder = pytest.importorskip("diffusers"), tmp_path_factory.mktemp("pipeline")
    vae = diffusers.AutoencoderKL(block_out_channels=(64,))
    unet = diffusers.UNet2DModel(sample_size=8, block_out_channels=(64,) * 4, layers_per_block=1)
    diffusers.LDMPipeline(vqvae=vae, unet=unet, scheduler=diffusers.DDIMScheduler()).save_pretrained(folder)
    return folder


def test_each_component_is_planned_for_its_own_turn(pipeline):
    plan = headrace.plan(pipeline, device="cpu", ram="6MB", disk_speed="1GB")
    assert plan.main == "unet" and plan.components["unet"].disk_bytes_per_pass == plan.disk_bytes_per_pass > 0
    assert plan.components["vqvae"].limit == "compute" and "vqvae" in str(plan)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Folders by hub name. It serves their small files and headers, and no weights."""
    folders = {}

    def download(name, allow_patterns, token, **_):
        assert token == "secret" and not any(each.endswith(("safetensors", "bin")) for each in allow_patterns)
        weights, snapshot = shutil.ignore_patterns("*.safetensors", "*.bin"), tmp_path / "hub" / name / "at" / "commit"
        return shutil.copytree(folders[name], snapshot, ignore=weights, dirs_exist_ok=True)

    def files(name, **_):
        return [each.relative_to(folders[name]).as_posix() for each in folders[name].rglob("*")]

    def header(name, file, revision, token):
        assert (revision, token) == ("commit", "secret")
        return huggingface_hub.parse_local_safetensors_file_metadata(folders[name] / file)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", files)
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", header)
    return folders


def planned(source, **arguments):
    return headrace.plan(source, device="cpu", ram="4MB", token="secret", **arguments)


@pytest.mark.parametrize("kind", ["llama", "pipeline"])
def test_of_a_model_on_the_hub_only_headers_are_fetched(kind, request, hub, tmp_path):
    source = hub["some/model"] = shutil.copytree(request.getfixturevalue(kind), tmp_path / "model")
    remote = planned("some/model")
    assert remote.tiers == planned(source).tiers and remote.transfer_seconds_per_pass > 0
    assert {each.suffix for each in (tmp_path / "hub").rglob("*") if each.is_file()} == {".json"}
    if sys.platform == "win32":
        gc.collect()  # Under Wine, a deleted file keeps its name while it is open.
    next(source.rglob("*.safetensors")).unlink()
    with pytest.raises(headrace.CheckpointError, match=r"some/model.*(is missing|no safetensors file)"):
        planned("some/model")


@pytest.mark.parametrize("is_complete", [False, True])
def test_cached_weights_are_not_copied_where_links_are_refused(llama, hub, tmp_path, monkeypatch, is_complete):
    def refuse(*_):
        raise OSError("A required privilege is not held by the client")

    def copy(source, target, real=shutil.copyfile, **options):
        assert not os.fspath(source).endswith(".safetensors")
        return real(source, target, **options)

    hub["some/model"] = llama
    cached = shutil.copytree(llama, tmp_path / "hub" / "some/model" / "at" / "commit")
    if not is_complete:
        next(cached.glob("*.safetensors")).unlink()
    else:
        monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", refuse)
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(os, "symlink", refuse)
    monkeypatch.setattr(shutil, "copyfile", copy)
    assert planned("some/model").tiers == planned(llama).tiers


@pytest.mark.parametrize("on_hub", [False, True])
def test_of_a_replacement_only_headers_are_fetched_and_of_what_it_replaces_nothing(pipeline, hub, tmp_path, on_hub):
    hub.update({"some/pipeline": shutil.copytree(pipeline, tmp_path / "pipeline"), "some/unet": pipeline / "unet"})
    (file := next(tmp_path.glob("pipeline/unet/*.safetensors"))).rename(file.with_suffix(".bin"))
    assert planned("some/pipeline" if on_hub else pipeline, unet="some/unet").tiers == planned(pipeline).tiers
    with pytest.raises(headrace.CheckpointError, match="Download it first"):
        planned("some/pipeline")


def test_of_what_a_single_file_lacks_only_headers_are_fetched(pipeline, hub, tmp_path):
    diffusers, hub["some/pipeline"] = pytest.importorskip("diffusers"), pipeline
    file = shutil.copy(next(pipeline.glob("unet/*.safetensors")), tmp_path / "unet.safetensors")
    assert planned(file, config="some/pipeline", model_class=diffusers.LDMPipeline).tiers == planned(pipeline).tiers


@pytest.mark.parametrize(("method", "words"), [("bitsandbytes", "Download it first"), ("hqq", "is quantized with")])
def test_quantized_models_on_the_hub_are_refused_by_their_name(llama, hub, tmp_path, method, words):
    folder = hub["some/model"] = shutil.copytree(llama, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": method}}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(headrace.CheckpointError, match=f"^some/model.*{words}"):
        planned("some/model")


def test_a_head_on_the_hub_is_not_tied_for_being_a_hole(hub, tmp_path):
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=2048, d_model=64, d_kv=8, d_ff=64, num_layers=1)
    )
    model.lm_head.weight = torch.nn.Parameter(torch.randn(2048, 64))
    model.config.tie_word_embeddings = False
    model.save_pretrained(tmp_path / "model")
    hub["some/model"] = tmp_path / "model"
    assert planned("some/model").tiers == planned(tmp_path / "model").tiers
    assert "lm_head.weight" in planned("some/model").tiers


def test_a_lost_connection_is_a_plain_error(llama, hub, monkeypatch):
    def fail(*_, **__):
        raise Exception("The server hung up.")

    hub["some/model"] = llama
    monkeypatch.setattr(huggingface_hub, "list_repo_files", fail)
    with pytest.raises(headrace.CheckpointError, match="hung up"):
        planned("some/model")


def test_the_doctor_ends_with_its_self_test_and_leaves_nothing(tmp_path):
    result = command("doctor", tmp_path, "--json")
    answer = json.loads(result.stdout)
    found = {each["topic"]: each["found"] for each in answer["findings"]}
    assert result.exit_code == 0 and answer["ok"] and not list(tmp_path.iterdir())
    assert found.keys() >= {"RAM", "container", "cpu", "disk", "direct I/O", "huge pages", "bus"}
    assert list(found)[-1] == "self-test" and found["self-test"].startswith("passed")
    assert f"torch {torch.__version__.partition('+')[0]}" in found["versions"]
    assert "no such" in command("doctor", tmp_path / "nope").stderr


def test_the_doctor_gives_a_fix_for_each_problem(tmp_path, monkeypatch):
    (switch := tmp_path / "enabled").write_text("always madvise [never]")
    monkeypatch.setattr(doctor, "HUGE_PAGES", switch)
    monkeypatch.setattr(doctor, "SLOW_DISK", 1e15)
    monkeypatch.setattr(File, "refuses_direct", True)
    monkeypatch.setattr("headrace.backends.host.memory", lambda: (400 * MB, 500 * MB))
    monkeypatch.setattr("headrace.backends.commit.spare", lambda: 400 * MB)
    out = command("doctor", tmp_path).stdout
    assert all(fix in out for fix in ("docker run --memory", "NVMe", "local file system"))
    assert "commit limit  " in out and "paging file" in out
    assert ("echo madvise" in out) == (sys.platform == "linux")


def test_the_self_test_notices_wrong_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(Reader, "_read_direct", lambda *_: True)
    result = command("doctor", tmp_path)
    assert result.exit_code == 1 and "FAILED" in result.stdout
