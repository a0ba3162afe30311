"""Files of torch.save, and quantized subclasses and modules."""

import argparse
import gc
import io
import json
import pickle
import zipfile

import pytest
import torch
from helpers import WIDTH, Net, budgets, same
from quantization.test_packed import agree, held, load, write_gguf
from torch import nn

import headrace
from headrace import CheckpointError, torch_private
from headrace.tensors import overwrite


@pytest.mark.parametrize("zipped", [True, False])
def test_strides_shared_storage_and_nesting(device, tmp_path, zipped):
    plain = Net(3)
    state, both = plain.state_dict(), torch.randn(2 * WIDTH + 1, WIDTH + 5)
    state["head.weight"] = torch.randn(WIDTH, WIDTH).t()
    state["layers.0.up.weight"], state["layers.1.up.weight"] = both[1 : WIDTH + 1, 5:], both[WIDTH + 1 :, :WIDTH]
    state["layers.2.up.weight"] = torch.randn(WIDTH).expand(WIDTH, WIDTH)
    plain.load_state_dict(state)
    path = tmp_path / "misnamed.safetensors"
    torch.save({"epoch": 3, "state_dict": state}, path, _use_new_zipfile_serialization=zipped)
    opened = headrace.open_checkpoint(path)
    same(dict(opened), dict(state))
    assert opened.metadata == {"epoch": 3} and opened["head.weight"].stride() == (1, WIDTH)
    model = load(path, device, build=lambda: Net(3))
    agree(model, plain.to(device))
    assert headrace.handle(model).stats().bytes_spilled == 0


def test_shards_and_other_nesting(tmp_path):
    plain = Net(2)
    state = plain.state_dict()
    shard_of = {key: f"pytorch_model-0000{1 + ('head' in key)}-of-00002.bin" for key in state}
    for shard in set(shard_of.values()):
        torch.save({key: state[key] for key in state if shard_of[key] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shard_of}))
    agree(load(tmp_path, torch.device("cpu"), build=lambda: Net(2)), plain)
    torch.save({"ema": state, "step": 1}, tmp_path / "a.pt")
    agree(load(tmp_path / "a.pt", torch.device("cpu"), build=lambda: Net(2), prefix="ema"), plain)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (nn.Linear(2, 2), "Linear.*runs no code"),
        ({"args": argparse.Namespace()}, "Namespace.*add_safe_globals"),
        ([torch.ones(2)], "holds a list"),
        ({"w": torch.eye(2).to_sparse()}, "sparse"),
    ],
)
def test_what_is_no_state_dict_is_refused(tmp_path, content, cause):
    torch.save(content, tmp_path / "file")
    with pytest.raises(CheckpointError, match=cause):
        headrace.open_checkpoint(tmp_path / "file")


class Versioned(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        assert metadata["version"] == 2
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("prefix", ["", "ema", "ema.", "state_dict"])
def test_module_versions_and_entries_beside_the_state_dict(tmp_path, prefix):
    def build():
        return nn.Sequential(Versioned(WIDTH, WIDTH))

    models = {"state_dict": build(), "ema": build()}
    torch.save({name: each.state_dict() for name, each in models.items()}, tmp_path / "file")
    plain, cpu = models[prefix.rstrip(".") or "state_dict"], torch.device("cpu")
    agree(load(tmp_path / "file", cpu, build=build, prefix=prefix), plain)
    agree(load(plain.state_dict(), cpu, build=build), plain)
    build().load_state_dict(headrace.open_checkpoint(tmp_path / "file"))


@pytest.mark.parametrize("linked", [False, True])
@pytest.mark.parametrize("zipped", [True, False])
def test_saving_over_the_file_that_a_model_streams_from(device, tmp_path, zipped, linked, request):
    gc.collect()
    hooks, plain, path = len(overwrite._undo), Net(2), tmp_path / "net.pt"
    torch.save(plain.state_dict(), path, _use_new_zipfile_serialization=zipped)
    if linked:
        request.getfixturevalue("symlinks")
        (tmp_path / "link").symlink_to(path)
    model = load(path, device, build=lambda: Net(2))
    for each in (model, plain.to(device)):
        each.head.bias.data += 1
    torch.save(model.state_dict(), tmp_path / "link" if linked else path, _use_new_zipfile_serialization=zipped)
    agree(model, plain)
    same(dict(torch.load(path, map_location="cpu")), dict(plain.cpu().state_dict()))
    assert (tmp_path / "link").is_symlink() == linked and overwrite._undo
    del model, each
    gc.collect()
    assert len(overwrite._undo) == hooks
    assert hooks or torch.serialization._open_file_like.__module__ == "torch.serialization"


def test_the_private_unpickler_takes_our_storages_and_runs_no_code():
    torch.save({"a": (both := torch.ones(6).half())[2:], "b": both}, stream := io.BytesIO())
    archive, storage = zipfile.ZipFile(stream), torch.UntypedStorage(12, device="meta")
    data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    state = torch_private.unpickle_weights(io.BytesIO(data), lambda _: torch_private.typed_storage(storage, torch.half))
    assert state["a"].is_meta and (state["a"].dtype, state["a"].storage_offset()) == (torch.half, 2)
    identity = torch_private.storage_identity
    assert {identity(each.untyped_storage()) for each in state.values()} == {identity(storage)}
    assert identity(storage) != identity(torch.UntypedStorage(12, device="meta"))
    with pytest.raises(pickle.UnpicklingError):
        torch_private.unpickle_weights(io.BytesIO(pickle.dumps(print, 2)), print)


class Int8(torch.Tensor):
    """A quantized subclass, in the way of torchao's."""

    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Int8(**inner)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        if func in (torch.ops.aten.detach.default, torch.ops.aten._to_copy.default):
            return Int8(
                func(args[0].codes, device=kwargs["device"]) if kwargs else args[0].codes.detach(),
                func(args[0].scale, **kwargs),
            )
        return func(*(each.codes * each.scale if isinstance(each, Int8) else each for each in args), **kwargs)


class Unit(nn.Module):
    """A quantized module, which saves a key that is no tensor of its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randint(-9, 9, (512, 512), dtype=torch.int8))
        self.step = torch.rand(()).item() / 100

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight_scale"] = torch.tensor(self.step, dtype=torch.float64)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.step = state.pop(prefix + "weight_scale").item()
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, x):
        return x @ (self.codes * self.step)


def chain(layer=lambda: nn.Linear(512, 512)):
    return nn.Sequential(*(layer() for _ in range(8)))


def by_hand():
    model = chain()
    for layer in model:
        codes = torch.randint(-9, 9, (512, 512), dtype=torch.int8)
        layer.weight = nn.Parameter(Int8(codes, torch.rand(512, 1) / 100), requires_grad=False)
    return model


def with_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model := chain(), quantization.Int8WeightOnlyConfig())
    return model


def with_quanto():
    quanto = pytest.importorskip("optimum.quanto")
    quanto.quantize(model := chain(), weights=quanto.qint8)
    quanto.freeze(model)
    return model


def with_nf4():
    layers = pytest.importorskip("bitsandbytes").nn
    return chain(lambda: layers.Linear4bit(512, 512, quant_type="nf4")).to("cpu")


def with_int8():
    layers = pytest.importorskip("bitsandbytes").nn
    return chain(lambda: layers.Linear8bitLt(512, 512, has_fp16_weights=False)).to("cpu")


def streams_and_agrees(model, plain, device):
    x, handle = torch.randn(2, 512).to(device), headrace.handle(model)
    with torch.no_grad():
        for _ in range(3):
            same(model(x), plain(x))
    same(model(x), plain(x))
    assert held(model) < 8 * 512 * 512 * 1.2
    assert handle.stats().bytes_read > held(model) > handle.plan.budgets[handle.plan.device_tier]
    handle.remove()
    same(model(x), plain(x))
    assert type(model[0].weight if hasattr(model[0], "weight") else None) is type(getattr(plain[0], "weight", None))


@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize("build", [by_hand, with_torchao, with_quanto, lambda: chain(Unit)])
def test_quantized_subclasses_and_modules_stream(device, tmp_path, build, from_file):
    if device.type != "cpu" and build in (with_torchao, with_quanto):
        pytest.skip("their kernels choose by the type of device")
    plain = build()
    torch.manual_seed(0)
    model, options = build(), {}
    if from_file:
        torch.save(plain.state_dict(), tmp_path / "file")
        with headrace.empty_weights() if build in (by_hand, with_torchao) else torch.no_grad():
            model = chain().requires_grad_(False) if build in (by_hand, with_torchao) else build()
        options = {"checkpoint": tmp_path / "file"}
    with torch.serialization.safe_globals([Int8]):
        headrace.offload(model, **options, **budgets(device, "min"))
    streams_and_agrees(model, plain.to(device), device)


@pytest.mark.parametrize("build", [with_nf4, with_int8])
def test_more_libraries_stream_on_the_cpu(build):
    plain = build()
    torch.manual_seed(0)
    headrace.offload(model := build(), device="cpu", ram="min")
    streams_and_agrees(model, plain, torch.device("cpu"))


@pytest.mark.parametrize("build", [with_torchao, with_quanto, with_nf4])
def test_lora_on_quantized_libraries(build):
    import peft

    plain = build()
    torch.manual_seed(0)
    headrace.offload(model := build(), device="cpu", ram="1MB")
    x, wrapped = torch.randn(2, 512), []
    base = plain(x)
    for each in (model, plain):
        torch.manual_seed(1)
        wrapped.append(peft.get_peft_model(each, peft.LoraConfig(target_modules=["3"], init_lora_weights=False)))
    same(wrapped[0](x), wrapped[1](x))
    assert not torch.equal(wrapped[0](x), base)
    same(wrapped[0].unload()(x), base)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["zip", "legacy", "gguf"])
def test_a_damaged_file_is_read_or_refused_and_nothing_else(tmp_path, kind):
    state, path = {"a": torch.ones(2, 32), "b": torch.ones(3)}, tmp_path / "file"
    if kind == "gguf":
        write_gguf(path, state)
    else:
        torch.save(state, path, _use_new_zipfile_serialization=kind == "zip")
    whole, refused = path.read_bytes(), 0
    for at in range(0, len(whole), 3):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ (1 << at % 8)]) + whole[at + 1 :])
        try:
            for value in headrace.open_checkpoint(path).values():
                value.clone()
        except CheckpointError as error:
            assert str(path) in str(error)
            refused += 1
    assert refused > 10
