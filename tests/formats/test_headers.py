"""Safetensors headers, shard indexes and folders: what is accepted, and each way they can be bad."""

import io
import json
import pickle

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import CheckpointError
from headrace.formats import safetensors as parser
from headrace.formats.locate import read_entries, shard_names, weight_file_names

INDEX = "model.safetensors.index.json"


def pack(header, data_bytes=0):
    raw = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(raw).to_bytes(8, "little") + raw + bytes(data_bytes)


def fields(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def write(path, *names):
    header = {name: fields(offsets=(8 * i, 8 * i + 8)) for i, name in enumerate(names)}
    path.write_bytes(pack(header, 8 * len(names)))
    return path


def write_index(path, shard_of):
    path.write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": shard_of}))
    return path


def torch_saved(**options):
    out = io.BytesIO()
    torch.save({"w": torch.ones(2)}, out, **options)
    return out.getvalue()


def refusal(path, variant=None):
    with pytest.raises(CheckpointError) as caught:
        read_entries(path, variant)
    message = str(caught.value)
    assert message.isprintable() and len(message) < 1000
    return message


GOOD = pack({"w": fields()}, 8)
BAD_FILES = {
    "empty": (b"", "is empty"),
    "cut in the length": (GOOD[:5], "ends inside its header"),
    "cut in the header": (GOOD[:20], "ends inside its header"),
    "cut in the data": (GOOD[:-1], "'w' ends at byte"),
    "allocated but never filled": (bytes(4096), "nothing but zeros"),
    "resumed wrongly": (GOOD + GOOD, "follow the last tensor"),
    "git-lfs pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
    "web page": (b"\n<!DOCTYPE html><html>Sign in</html>", "HTML"),
    "gguf": (b"GGUF\3\0\0\0" + b"{".ljust(16, b"\0"), "GGUF"),
    "torch zip, cut": (torch_saved()[:-30], "not finished"),
    "torch legacy, cut": (torch_saved(_use_new_zipfile_serialization=False)[:-1], "not finished"),
    "another format": (b"\x89HDF\r\n\x1a\n" + bytes(8), "HDF5"),
    "absurd length": (b"\xff" * 8 + b"{}", "the limit is"),
    "no header": (pack(b"") + b"x", "not valid JSON"),
    "bad json": (pack(b'{"w":'), "not valid JSON"),
    "endless number": (pack(b'{"w":' + b"9" * 100_000 + b"}"), "not valid JSON"),
    "bad utf-8": (pack(b'{"\xff":1}'), "not UTF-8"),
    "deep nesting": (pack(b'{"w":' + b"[" * 200_000), "nested too deeply"),
    "not an object": (pack([]), "not a JSON object"),
    "duplicate name": (pack(b'{"w":{},"w":{}}'), "'w' twice"),
    "half a surrogate pair": (pack({"\ud800": fields()}, 8), "not valid Unicode"),
    "metadata of numbers": (pack({"__metadata__": {"step": 1}}), "metadata"),
    "metadata as a list": (pack({"__metadata__": []}), "metadata"),
    "overlap": (pack({"a": fields(), "b": fields(offsets=(4, 12))}, 12), "'b' overlaps tensor 'a'"),
    "same range twice": (pack({"a": fields(), "b": fields()}, 8), "'b' overlaps tensor 'a'"),
    "gap": (pack({"a": fields(offsets=(4, 12))}, 12), "'a' follows a gap"),
    "escapes in a long name": (pack({"\x1b[2J\n" * 10_000: 1}), r"'\x1b[2J\n"),
}
BAD_TENSORS = [
    (None, "needs a dtype"),
    ({"dtype": "F32", "shape": [2]}, "needs a dtype"),
    *((fields(dtype=dtype), "unknown dtype") for dtype in ("F33", "f32", None, ["F32"])),
    *(
        (fields(shape=shape), "impossible shape")
        for shape in (2, "2", [True, 2], [-1, -2], [2.0], [[2]], [2**64], [2**40, 2**40, 0], [2**62] * 100_000)
    ),
    *(
        (fields(offsets=offsets), "impossible offsets")
        for offsets in (None, [0], [0, 8, 8], [8, 0], [-8, 0], [False, 8], [0, float("nan")], [0, 2**64])
    ),
    (fields(shape=[3]), "takes 12"),
    (fields(offsets=(2**40, 2**40 + 8)), "the file has only"),
    (fields(shape=[0], offsets=(9, 9)), "the file has only"),
    (fields(dtype="F4", shape=[16, 1]), "not whole bytes"),
    (fields(dtype="F4", shape=[]), "not whole bytes"),
]


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, case):
    content, cause = BAD_FILES[case]
    path = tmp_path / "model.safetensors"
    path.write_bytes(content)
    message = refusal(path)
    assert message.startswith(str(path)) and cause in message.removeprefix(str(path))


@pytest.mark.parametrize(("tensor", "cause"), BAD_TENSORS)
def test_a_bad_tensor_is_refused_by_name(tmp_path, tensor, cause):
    path = tmp_path / "model.safetensors"
    path.write_bytes(pack({"layer.weight": tensor}, 8))
    message = refusal(path)
    assert message.startswith(f"{path}: tensor 'layer.weight'") and cause in message


def test_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "model.safetensors").write_bytes(pickle.dumps(Payload()))
    assert "runs no code" in refusal(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("count", [4, 9])
def test_the_number_of_tensors_is_limited(tmp_path, monkeypatch, count):
    monkeypatch.setattr(parser, "MAX_TENSORS", 3)
    assert len(read_entries(write(tmp_path / "fits", *"abc"))[0]) == 3
    assert "more than 3 tensors" in refusal(write(tmp_path / "over", *map(str, range(count))))


@pytest.mark.parametrize("length", [0x0280, 0x0480, ord("<")])
def test_a_header_length_may_spell_another_formats_magic(tmp_path, length):
    path = tmp_path / "weights.bin"
    path.write_bytes(pack(json.dumps({"w": fields()}).encode().ljust(length), 8))
    assert list(read_entries(path)[0]) == ["w"]


@pytest.mark.parametrize("header", [{}, {"__metadata__": None}])
def test_a_file_may_hold_nothing(tmp_path, header):
    (tmp_path / "model.safetensors").write_bytes(pack(header))
    assert read_entries(tmp_path) == ({}, {})


@st.composite
def tensors(draw):
    dtype, _ = draw(st.sampled_from(list(parser._DTYPES.values())))
    dtype = getattr(torch, dtype)
    shape = draw(st.lists(st.integers(0, 3), min_size=int(dtype == torch.float4_e2m1fn_x2), max_size=3))
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    data = draw(st.binary(min_size=nbytes, max_size=nbytes))
    if not data:
        return torch.empty(shape, dtype=dtype), data
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape), data


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    saved=st.dictionaries(st.text(max_size=8), tensors(), min_size=1, max_size=5),
    metadata=st.none() | st.dictionaries(st.text(max_size=8), st.text(max_size=8), max_size=3),
)
def test_what_the_library_writes_is_read_back(tmp_path_factory, saved, metadata):
    path = tmp_path_factory.mktemp("library") / "model.safetensors"
    safetensors.torch.save_file({name: tensor for name, (tensor, _) in saved.items()}, path, metadata)
    entries, found_metadata = read_entries(path)
    assert entries.keys() == saved.keys() and found_metadata == (metadata or {})
    for name, (tensor, data) in saved.items():
        dtype, shape, (file, offset, nbytes) = entries[name]
        assert (getattr(torch, dtype), shape, file.read(offset, nbytes)) == (tensor.dtype, tensor.shape, data)


def test_standard_names_are_preferred_in_order(tmp_path):
    write(tmp_path / "other.safetensors", "other")
    for variant in (None, "fp16"):
        for name in reversed(weight_file_names(variant)):
            if name.endswith(".json"):
                write_index(tmp_path / name, {name: write(tmp_path / f"{name}.shard", name).name})
            else:
                write(tmp_path / name, name)
            assert list(read_entries(tmp_path, variant)[0]) == [name]
    assert weight_file_names("fp16")[:2] == ["model.fp16.safetensors", "model.safetensors.index.fp16.json"]


def test_the_only_file_or_index_is_taken(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))  # Windows' name for it.
    write(tmp_path / "Mon Modèle.SafeTensors", "a")
    (tmp_path / "._Mon Modèle.SafeTensors").write_bytes(b"left by macOS")
    assert list(read_entries("~")[0]) == ["a"]
    write(tmp_path / "second.safetensors", "b")
    assert "'Mon Modèle.SafeTensors', 'second.safetensors'" in refusal(tmp_path)
    write_index(tmp_path / "net.safetensors.index.json", {"a": "Mon Modèle.SafeTensors", "b": "second.safetensors"})
    assert list(read_entries(tmp_path)[0]) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "variant", "cause"),
    [
        ("config.json", None, "no safetensors file"),
        ("model.safetensors", "fp16", "no weights of the variant 'fp16'"),
        ("model-00001-of-00002.safetensors", None, "the index of"),
    ],
)
def test_a_folder_without_the_weights_says_what_it_has(tmp_path, name, variant, cause):
    write(tmp_path / name, "w")
    assert cause in refusal(tmp_path, variant)


def test_a_path_to_nothing_is_refused(tmp_path):
    assert "cannot be opened" in refusal(tmp_path / "absent")
    assert "not a path" in refusal("")


def test_shards_may_be_links_and_the_index_may_have_a_bom(tmp_path, symlinks):
    folder = tmp_path / "snapshot"
    folder.mkdir()
    (folder / "one").symlink_to(write(tmp_path / "blob1", "a", "unlisted"))
    (folder / "two").symlink_to(write(tmp_path / "blob2", "a", "b"))
    index = write_index(folder / INDEX, {"a": "one", "b": "two"})
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes())
    found = {name: entry.range.file.name for name, entry in read_entries(index)[0].items()}
    assert found == {"a": str(folder / "one"), "unlisted": str(folder / "one"), "b": str(folder / "two")}
    assert shard_names(index) == ["one", "two"]


def test_a_missing_shard_or_tensor_is_named(tmp_path):
    write(tmp_path / "one", "a")
    write_index(tmp_path / INDEX, {"a": "one", "b": "two"})
    assert "the shard 'two', with tensor 'b', is missing" in refusal(tmp_path)
    write(tmp_path / "two", "c")
    assert "tensor 'b' is listed in 'two', which does not have it" in refusal(tmp_path)


@pytest.mark.parametrize("shard", ["../outside", "sub/../../outside", "..\\outside", "{}", "", "a\0", "\x1b[2J", 1, []])
def test_an_index_may_only_name_files_in_its_folder(tmp_path, shard):
    outside = write(tmp_path / "outside", "w")
    (tmp_path / "model").mkdir()
    index = write_index(tmp_path / "model" / INDEX, {"w": str(outside) if shard == "{}" else shard})
    assert "its own folder" in refusal(index)
    with pytest.raises(CheckpointError):
        shard_names(index)


@pytest.mark.parametrize(
    "content", [b"", b'{"weight_map', b"\xff\xff", b"[" * 9999, b"[]", b'{"weight_map":[]}'], ids=range(6)
)
def test_a_damaged_index_is_refused(tmp_path, content):
    (tmp_path / INDEX).write_bytes(content)
    assert refusal(tmp_path).startswith(str(tmp_path / INDEX))
