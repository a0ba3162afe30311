"""`offload(checkpoint=)`, `open_checkpoint` and `empty_weights`."""

import json
import threading

import pytest
import torch
from helpers import WIDTH, Net, same, save
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import headrace
from headrace.tensors.lazy import Lazy


@pytest.fixture
def plain():
    return Net(3)


def empty(build=lambda: Net(3)):
    with headrace.empty_weights():
        return build()


def agree(model, plain):
    x = torch.randn(2, WIDTH)
    same(model(x), plain(x))


def load(checkpoint, model=None, **options):
    model = empty() if model is None else model
    return model, headrace.offload(model, checkpoint=checkpoint, ram="min", device="cpu", **options)


def test_shards_that_split_blocks_in_a_read_only_folder_of_links(plain, tmp_path, symlinks):
    folder, state = tmp_path / "Mon Modèle", plain.state_dict()
    folder.mkdir()
    shard_of = {name: f"Part {at % 3}.safetensors" for at, name in enumerate(state)}
    for shard in set(shard_of.values()):
        blob = save({name: state[name] for name in state if shard_of[name] == shard}, tmp_path / f"blob{shard[5]}")
        blob.chmod(0o444)
        (folder / shard).symlink_to(blob)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    for checkpoint in (folder, str(folder / "model.safetensors.index.json")):
        agree(load(checkpoint)[0], plain)


@pytest.mark.parametrize("prefix", ["model.net.", "model.net"])
def test_a_prefix_selects_and_is_suggested(plain, tmp_path, prefix):
    state = {f"model.net.{name}": value for name, value in plain.state_dict().items()}
    path = save({**state, "vae.weight": torch.ones(3)}, tmp_path / "all")
    with pytest.raises(headrace.CheckpointError, match=r"Try prefix='model\.net\.'"):
        load(path)
    model, handle = load(path, prefix=prefix)
    assert (handle.missing_keys, handle.unexpected_keys) == ([], [])
    agree(model, plain)


def test_a_lazy_dict_can_be_renamed_fused_and_added_to(plain, tmp_path):
    state = plain.state_dict()
    top, bottom = state.pop("head.weight").chunk(2)
    bias = state.pop("head.bias")
    save_file({**state, "top": top.clone(), "bottom.T": bottom.t().contiguous()}, tmp_path / "f", {"by": "us"})
    opened = headrace.open_checkpoint(tmp_path / "f")
    assert opened.metadata == {"by": "us"}
    assert (opened["top"].shape, opened["top"].dtype) == (top.shape, top.dtype)
    lazy = dict(opened)
    lazy["head.weight"], lazy["head.bias"] = torch.cat([lazy.pop("top"), lazy.pop("bottom.T").t()]), bias
    (first, handle), (second, _) = load(lazy), load(lazy)
    assert handle.stats().bytes_spilled == 0
    second.head.weight.data.zero_()
    second.head.bias.data.zero_()
    agree(first, plain)
    with pytest.raises(TypeError):
        opened["top"] = top


def test_a_dict_of_ordinary_tensors_is_not_shared(plain):
    model = empty()
    headrace.offload(model, checkpoint=plain.state_dict(), device="cpu")
    model.head.weight.data.zero_()
    assert plain.head.weight.any()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("head.weight"), "lacks 'head.weight'"),
        (lambda state: state.update(extra=torch.ones(1)), "no place for 'extra'"),
        (lambda state: state.update({"head.weight": torch.ones(2, 2)}), r"head\.weight.*\[2, 2\]"),
    ],
)
def test_a_mismatch_names_file_and_tensor_and_changes_nothing(plain, tmp_path, damage, message):
    state, model = plain.state_dict(), Net(3)
    damage(state)
    before = [(each, each.clone()) for each in model.parameters()]
    with pytest.raises(headrace.CheckpointError, match=f"wrong.*{message}"):
        load(save(state, tmp_path / "wrong"), model)
    assert all(
        now is old and torch.equal(now, value) for now, (old, value) in zip(model.parameters(), before, strict=True)
    )
    assert headrace.handle(model) is None


def test_without_strict_a_missing_weight_is_an_error_until_it_is_filled(plain, tmp_path):
    state = {**plain.state_dict(), "extra": torch.ones(1)}
    head = {name: state.pop(name) for name in ("head.weight", "head.bias")}
    model, handle = load(save(state, tmp_path / "f"), strict=False)
    assert (handle.missing_keys, handle.unexpected_keys) == (list(head), ["extra"])
    with pytest.raises(headrace.CheckpointError, match=r"'head\.\w+' has no value"):
        agree(model, plain)
    model.load_state_dict(head, strict=False)
    agree(model, plain)
    assert "head.weight" in handle.plan.tiers


def test_a_tied_weight_needs_only_one_name(tmp_path):
    def tied():
        net = Net(3)
        net.head.weight = net.layers[0].up.weight
        return net

    plain = tied()
    state = plain.state_dict()
    del state["layers.0.up.weight"]
    agree(load(save(state, tmp_path / "f"), empty(tied))[0], plain)


def test_the_checkpoint_gives_the_dtype(plain, tmp_path):
    model, _ = load(save(plain.bfloat16(), tmp_path / "f"))
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}


def test_values_that_nothing_gives_are_refused_by_name(plain, tmp_path):
    with pytest.raises(headrace.CheckpointError, match=r"layers\.0\.norm\.weight"):
        headrace.offload(empty())
    with torch.device("meta"):
        model = Net(3)
        model.register_buffer("angles", torch.arange(4.0), persistent=False)
    with pytest.raises(headrace.CheckpointError, match=r"'angles'.*empty_weights"):
        load(save(plain, tmp_path / "f"), model)


def test_empty_weights_is_for_this_thread_only_and_leaves_nothing_behind():
    register, built = nn.Module.register_parameter, []
    with headrace.empty_weights():
        with headrace.empty_weights():
            thread = threading.Thread(target=lambda: built.append(nn.BatchNorm1d(2)))
            thread.start()
            thread.join()
        ours = nn.BatchNorm1d(2)
    assert (ours.weight.is_meta, ours.running_var.tolist(), built[0].weight.is_meta) == (True, [1, 1], False)
    assert nn.Module.register_parameter is register


STEPS = {
    "transpose": lambda t: t.transpose(0, -1),
    "permute": lambda t: t.movedim(0, -1),
    "narrow": lambda t: t[1:] if len(t) > 1 else t,
    "step": lambda t: t[..., ::2],
    "contiguous": lambda t: t.contiguous(),
    "half": lambda t: t.half(),
    "float": lambda t: t.float(),
    "cat": lambda t: torch.cat([t, t[:1]]),
    "cat inner": lambda t: torch.cat([t[:, :1], t], dim=1),
    "stack": lambda t: torch.stack([t[0], t[-1]], dim=1),
    "reshape": lambda t: t.reshape(len(t), 1, -1),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    value = torch.randn(3, 4, 2048)
    return value, headrace.open_checkpoint(save({"w": value}, tmp_path_factory.mktemp("lazy") / "f"))


@given(st.lists(st.sampled_from(sorted(STEPS)), max_size=5))
def test_chains_of_lazy_operators_equal_the_real_ones(stored, steps):
    value, lazy = stored[0], stored[1]["w"]
    for step in steps:
        value, lazy = STEPS[step](value), STEPS[step](lazy)
    same(lazy, value)
    assert "reshape" in steps or isinstance(lazy, Lazy)
