"""Packed weights: storage_dtype, fp8 checkpoints and GGUF, each against a plain model with the widened values."""

import copy
import json
import weakref
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
from helpers import WIDTH, Net, budgets, same, save
from torch import nn

import headrace
from headrace import CheckpointError, OptionError
from headrace.quantization.ggml import FORMATS
from headrace.quantization.packed import packed_form
from headrace.quantization.schemes.folding import fold_scales
from headrace.tensors import source
from headrace.tensors.lazy import is_packed

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
KINDS = ["storage", "loaded", "fp8", "gguf"]


def random_blocks(kind, shape):
    """Any bytes are valid blocks. Those whose scales are large or not numbers are left out."""
    code = gguf.GGMLQuantizationType[kind]
    values, nbytes = gguf.GGML_QUANT_SIZES[code]
    count = int(np.prod(shape)) // values
    blocks = np.random.default_rng(count).integers(0, 256, (40 * count, nbytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        blocks = blocks[np.abs(gguf.dequantize(blocks, code)).max(1) < 1000]
    return blocks[:count].reshape(*shape[:-1], -1)


def write_gguf(path, tensors, kind="Q8_0", arch="test", prepare=None):
    """Matrices are quantized, unless they are given as blocks. Returns what the `gguf` package reads back."""
    writer, code = gguf.GGUFWriter(path, arch), gguf.GGMLQuantizationType[kind]
    if prepare:
        prepare(writer)
    for name, value in tensors.items():
        if isinstance(value, np.ndarray):
            writer.add_tensor(name, value, raw_dtype=code)
        elif value.dim() > 1 and value.shape[-1] % 32 == 0:
            writer.add_tensor(name, gguf.quantize(value.float().numpy(), code), raw_dtype=code)
        else:
            writer.add_tensor(name, value.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {
        each.name: torch.tensor(gguf.dequantize(each.data, each.tensor_type)) for each in gguf.GGUFReader(path).tensors
    }


def to_fp8(weight, dtype=E4M3, block=None):
    """Codes, a scale for each block (a row if None), and the values that they stand for."""
    rows, columns = block or (1, weight.shape[1])
    scales = nn.functional.max_pool2d(weight.float().abs()[None], (rows, columns), ceil_mode=True)[0]
    scales /= torch.finfo(dtype).max
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
    codes = (weight.float() / spread).to(dtype)
    return codes, scales, codes.float() * spread


def scaled_state(state, suffix="weight_scale", dtype=E4M3, block=None):
    stored, values = dict(state), dict(state)
    for key in [key for key, value in state.items() if value.dim() == 2 and value.numel() >= 1 << 14]:
        stored[key], stored[key.removesuffix("weight") + suffix], values[key] = to_fp8(state[key], dtype, block)
    return stored, values


def load(path, device, budget="min", build=Net, **options):
    with headrace.empty_weights():
        model = build()
    headrace.offload(model, checkpoint=path, **budgets(device, budget), **{"fused": False} | options)
    return model


def plain_with(values, device, dtype=torch.float32, build=Net):
    plain = build().to(dtype)
    plain.load_state_dict(values)
    return plain.to(device)


def agree(model, plain):
    weight = next(plain.parameters())
    x = torch.randn(3, WIDTH).to(weight.device, weight.dtype)
    with torch.no_grad():
        same(model(x), plain(x))
        same(model(x), plain(x))
    same(model(x), plain(x))


def pair(kind, device, folder, budget=800_000):
    model = Net()
    state = model.state_dict()
    stored, values = scaled_state(state)
    if kind == "loaded":
        headrace.offload(model, storage_dtype=E4M3, fused=False, **budgets(device, budget))
    elif kind == "storage":
        model = load(save(state, folder / "wide"), device, budget, storage_dtype="fp8")
    elif kind == "fp8":
        model = load(save(stored, folder / "fp8"), device, budget)
    else:
        values = write_gguf(folder / "gguf", state)
        model = load(folder / "gguf", device, budget)
    return model, plain_with(values, device)


def held(model):
    return sum(headrace.handle(model).plan.bytes_by_tier().values())


@pytest.mark.parametrize("budget", ["min", 800_000, "8MB"])
@pytest.mark.parametrize("kind", KINDS)
def test_packed_weights_give_the_same_result_in_every_tier_and_stay_packed(device, tmp_path, kind, budget):
    model, plain = pair(kind, device, tmp_path, budget)
    agree(model, plain)
    same(dict(model.state_dict()), dict(plain.state_dict()))
    handle = headrace.handle(model)
    stats, limits = handle.stats(), handle.plan.budgets
    assert stats.peak_ram_bytes <= limits["ram"] and stats.peak_vram_bytes <= limits.get("vram", 0)
    assert held(model) < 17 * WIDTH * WIDTH * 1.12


@pytest.mark.parametrize("kind", ["fp8", "gguf"])
def test_only_packed_bytes_are_moved(device, tmp_path, kind):
    model, _ = pair(kind, device, tmp_path, "min")
    x, handle = torch.randn(3, WIDTH).to(device), headrace.handle(model)
    before = handle.stats()
    with torch.no_grad():
        for _ in range(10):
            model(x)
    after, packed = handle.stats(), (tmp_path / kind).stat().st_size
    assert 5 * packed < after.bytes_read - before.bytes_read < 10.5 * packed
    assert after.bytes_to_device - before.bytes_to_device < 10.5 * packed


@pytest.mark.parametrize("kind", KINDS)
def test_edits_casts_copies_and_removal_of_packed_weights(device, tmp_path, kind):
    model, plain = pair(kind, device, tmp_path)
    agree(copy.deepcopy(model), plain)
    for each in (model, plain):
        with torch.no_grad():
            each.layers[0].up.weight.mul_(2)
            each.layers[7].down.weight.data[3] = 1
            each.layers[2].up.weight.data = each.layers[2].up.weight + 1
    agree(model, plain)
    agree(model.bfloat16(), plain.bfloat16())
    agree(model.float(), plain.float())
    assert is_packed(model.head.weight) and held(model) < 10 * WIDTH * WIDTH * 4
    headrace.handle(model).remove()
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    agree(model, plain)


@pytest.mark.parametrize("budget", [800_000, "8MB"])
def test_a_block_may_write_to_its_packed_weight(device, tmp_path, budget):
    model, plain = pair("gguf", device, tmp_path, budget)
    x = torch.randn(3, WIDTH).to(device)

    def double(layer, _):
        layer.weight.mul_(2)

    for each in (model, plain):
        each.layers[3].up.register_forward_pre_hook(double)
    with torch.no_grad():
        for _ in range(3):
            same(model(x), plain(x))


@pytest.mark.parametrize("kind", KINDS)
def test_lora_has_its_full_effect_and_comes_off_exactly(device, tmp_path, kind):
    import peft

    model, plain = pair(kind, device, tmp_path)
    base, wrapped = copy.deepcopy(plain), []
    for each in (model, plain):
        torch.manual_seed(1)
        wrapped.append(peft.get_peft_model(each, peft.LoraConfig(target_modules=["up"], init_lora_weights=False)))
    agree(*wrapped)
    x = torch.randn(3, WIDTH).to(device)
    assert not torch.equal(wrapped[0](x), base(x))
    for each in wrapped:
        each(x).sum().backward()
    same(*([value.grad for value in each.parameters() if value.requires_grad] for each in wrapped))
    agree(wrapped[0].unload(), base)


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize(
    ("storage", "dtype"),
    [(E5M2, torch.float32), (E4M3, torch.bfloat16), (torch.bfloat16, torch.float32), (torch.float16, torch.float32)],
)
def test_storage_dtypes_spare_what_they_should(device, tmp_path, storage, dtype, loaded):
    model = Net()
    model._keep_in_fp32_modules = ["head"]
    values = {key: value.to(dtype) for key, value in model.state_dict().items()}
    for key, value in values.items():
        if value.dim() == 2 and not key.startswith(("head", "layers.1.")):
            values[key] = to_fp8(value, storage)[2] if storage.itemsize == 1 else value.to(storage)
    options = {} if loaded else {"checkpoint": save(model, tmp_path / "wide")}
    options |= {"dtype": dtype, "fused": False, "storage_dtype": {"default": storage, "layers.1": None}}
    headrace.offload(model, **options, **budgets(device, "min"))
    agree(model, plain_with(values, device, dtype))
    assert {each.dtype for each in model.parameters()} == {dtype} and is_packed(model.layers[0].up.weight)


def test_storage_dtype_is_checked():
    with pytest.raises(OptionError, match=r"storage_dtype=torch\.int16"):
        headrace.offload(Net(1), storage_dtype=torch.int16)


@pytest.mark.parametrize(
    ("suffix", "dtype", "block"),
    [
        ("scale_weight", E4M3, (WIDTH, WIDTH)),
        ("weight_scale", E5M2, None),
        ("weight_scale_inv", E4M3, (128, 128)),
        ("weight_scale_inv", torch.float8_e4m3fnuz, (64, 32)),
    ],
)
def test_scaled_fp8_checkpoints(device, tmp_path, monkeypatch, suffix, dtype, block):
    monkeypatch.setattr("headrace.quantization.quantizer.values_at_a_time", lambda *_: 50 * WIDTH)
    stored, values = scaled_state(Net(2).state_dict(), suffix, dtype, block)
    stored |= {"scaled_fp8": torch.zeros(2).to(E4M3), "head.input_scale": torch.ones(())}
    stored["head.k_scale"] = torch.ones(())
    for checkpoint in (save(stored, tmp_path / "fp8"), stored):
        model = load(checkpoint, device, build=lambda: Net(2).bfloat16())
        agree(model, plain_with(values, device, torch.bfloat16, lambda: Net(2)))


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("codes", [torch.arange(256), torch.arange(256) // 2 * 2, torch.arange(128) + 127])
def test_every_fp8_code_is_widened_right(device, tmp_path, dtype, codes):
    weight = codes.to(torch.uint8).view(dtype).repeat(256, 1)
    path = save({"weight": weight, "bias": weight[:, 9]}, tmp_path / "fp8")
    model = load(path, device, build=lambda: nn.Linear(len(codes), 256))
    torch.testing.assert_close(model.weight.clone().cpu(), weight.float(), rtol=0, atol=0, equal_nan=True)
    assert model.bias.dtype == torch.float32


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"head.weight_scale": torch.ones(7, 5, 3)}, "scales of shape"),
        ({"head.scale_weight": torch.ones(())}, "two scales"),
        ({"head.pre_quant_scale": torch.ones(WIDTH)}, "pre_quant_scale"),
        ({"head.weight_scale": None, "head.weight.scale": torch.ones(())}, r"weight\.scale"),
        ({"head.weight_scale": None, "head.weight_s": torch.ones(())}, "weight_s'"),
        ({"head.alpha": torch.ones(())}, "alpha"),
        ({"head.comfy_quant": torch.tensor(list(b'{"format": "mxfp8"}'), dtype=torch.uint8)}, "mxfp8"),
        ({"layers.0.up.qweight": torch.ones(3), "layers.0.up.weight": None, "layers.0.up.weight_scale": None}, "GPTQ"),
    ],
)
def test_unknown_quantization_is_refused_even_when_not_strict(tmp_path, extra, cause):
    stored = {key: value for key, value in (scaled_state(Net(1).state_dict())[0] | extra).items() if value is not None}
    with pytest.raises(CheckpointError, match=cause):
        load(save(stored, tmp_path / "odd"), torch.device("cpu"), build=lambda: Net(1), strict=False)


def test_fp8_tensors_whose_names_begin_alike_are_not_taken_for_scales(tmp_path):
    state = {name: torch.randn(4, 4).to(E4M3) for name in ("table", "table_audio")}
    folded = fold_scales(headrace.open_checkpoint(save(state, tmp_path / "fp8")), dict, "file")
    same(folded, {name: value.float() for name, value in state.items()})


@pytest.mark.parametrize("change", [lambda value: value, lambda value: value.bfloat16()])
def test_codes_that_were_parted_from_their_scales_are_refused(tmp_path, change):
    stored, values = scaled_state(Net(1).state_dict())
    opened, cpu = headrace.open_checkpoint(save(stored, tmp_path / "fp8")), torch.device("cpu")
    state = {f"net.{key}": change(value) if value.dtype == E4M3 else value for key, value in opened.items()}
    agree(load(state, cpu, build=lambda: Net(1), prefix="net"), plain_with(values, cpu, build=lambda: Net(1)))
    with pytest.raises(CheckpointError, match="'weight_scale' beside it"):
        load({key: state[f"net.{key}"] for key in values}, cpu, build=lambda: Net(1))


@pytest.mark.parametrize(
    "stated",
    [
        {"weight_block_size": [1, 192]},
        {"config_groups": {"all": {"weights": {"group_size": 192}}}},
        {"config_groups": {"all": {"weights": {"group_size": None, "block_structure": [1, 192]}}}},
    ],
)
def test_a_block_size_in_doubt_comes_from_the_config(tmp_path, stated):
    stored, values = scaled_state({"weight": torch.randn(64, 384)}, block=(1, 192))
    arguments = save(stored, tmp_path / "fp8"), torch.device("cpu"), "min", lambda: nn.Linear(384, 64, bias=False)
    with pytest.raises(CheckpointError, match="192 or 256"):
        load(*arguments)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": stated}))
    same(load(*arguments).weight.clone(), values["weight"])


@pytest.mark.parametrize(("storage", "value"), [("fp8", -torch.inf), ("e5m2", torch.inf), ("fp16", 1e5)])
def test_values_that_the_storage_dtype_cannot_hold_are_spared_or_refused(device, tmp_path, storage, value):
    model = Net(1)
    model.head.weight.data[3, 5] = value
    weight, path = model.head.weight.detach().clone(), save(model, tmp_path / "wide")
    headrace.offload(model, storage_dtype=storage, **budgets(device, "min"))
    same(model.head.weight.clone().cpu(), weight)
    assert is_packed(model.layers[0].up.weight)
    with pytest.raises(OptionError, match="cannot hold"), torch.no_grad():
        load(path, device, build=lambda: Net(1), storage_dtype=storage)(torch.ones(1, WIDTH).to(device))


@pytest.mark.parametrize("kind", [*FORMATS, "F16", "BF16"])
def test_gguf_types_equal_the_gguf_package(device, tmp_path, kind):
    weight = random_blocks(kind, (65, 512)) if kind in FORMATS else torch.randn(65, 512)
    expected = write_gguf(tmp_path / "file", {"weight": weight}, kind)["weight"]
    for dtype in (torch.float32, torch.bfloat16):
        model = load(tmp_path / "file", device, build=lambda: nn.Linear(512, 65, bias=False), dtype=dtype)
        same(model.weight.clone().cpu(), expected.to(dtype))
        assert held(model) <= (tmp_path / "file").stat().st_size


def test_packed_tensors_stay_packed_through_fusion_and_rearrangement(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "values_at_a_time", lambda *_: 3000)
    values = write_gguf(tmp_path / "file", {name: torch.randn(4, 32, 64) for name in "ab"}, "Q4_0")
    for change in (
        lambda state: torch.cat([state["a"], state["b"]], 1).bfloat16(),
        lambda state: torch.stack([state["b"][2], state["a"][1]]).half(),
        lambda state: state["a"].view(4, 16, 2, 64).transpose(1, 2).contiguous().bfloat16(),
        lambda state: state["a"][1:3].transpose(1, 2).contiguous(),
        lambda state: torch.cat([state["a"], state["b"]], 2).half(),
    ):
        expected, wide = change(values), change(headrace.open_checkpoint(tmp_path / "file"))._storage.source
        expected, (packed, packing) = expected.view(-1).view(torch.uint8), packed_form(wide)
        packing.dequantize(packed.read(), out := torch.empty_like(expected))
        same(out, expected)
        assert packed.nbytes <= wide.nbytes * 18 / 64
        if not isinstance(wide, source.Rearranged):
            same(wide.slice(100, 5000).read(), expected[100:5100])
            assert packed_form(wide.slice(0, wide.nbytes // 2))[0].nbytes == packed.nbytes // 2


def test_bad_gguf_files_are_refused(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "file", "test")
    writer.add_tensor("w", np.zeros((2, 292), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_K)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    with pytest.raises(CheckpointError, match="'w' has the GGUF type Q8_K"):
        headrace.open_checkpoint(path)
    write_gguf(path, {"w": torch.randn(16, 32)})
    whole = path.read_bytes()
    for length in range(4, len(whole), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match="not finished"):
            headrace.open_checkpoint(path)


def test_a_gguf_file_in_parts(tmp_path):
    values = {}
    for number, name in enumerate("ab", 1):
        path = tmp_path / f"m-{number:05}-of-00002.gguf"
        values |= write_gguf(path, {name: torch.randn(2, 32)}, prepare=lambda out: out.add_uint16("split.count", 2))
    same(dict(headrace.open_checkpoint(tmp_path)), values)


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_packed_weights_under_other_modes_and_threads(tmp_path, mode):
    model, plain = pair("gguf", torch.device("cpu"), tmp_path, "min")

    def run(each):
        with torch.no_grad(), mode():
            return each(torch.ones(3, WIDTH))

    with ThreadPoolExecutor(3) as pool:
        same(list(pool.map(run, [model] * 6)), [run(plain)] * 6)


def test_a_packed_model_is_freed_without_the_collector(tmp_path):
    model, plain = pair("fp8", torch.device("cpu"), tmp_path)
    agree(model, plain)
    cell = weakref.ref(model.head.weight._storage)
    del model
    assert cell() is None
