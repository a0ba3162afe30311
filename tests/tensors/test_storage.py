"""The owner of a weight's state, with no engine around it."""

import pytest
import torch
from helpers import same
from hypothesis import given
from hypothesis import strategies as st

from headrace.tensors import lending
from headrace.tensors.layout import CPU
from headrace.tensors.spill import Spill
from headrace.tensors.storage import LazyStorage, State

BYTES = torch.arange(50_000).mul(7).to(torch.uint8)


@pytest.fixture
def storage(tmp_path):
    source = (spill := Spill(tmp_path)).write([BYTES])
    return LazyStorage(source, source.nbytes, CPU, spill)


def test_reading_holds_nothing_and_a_write_drops_the_source(storage):
    same(storage.read(), BYTES)
    before = storage.snapshot()
    assert storage.state is State.ABSENT
    storage.edit()[0] = 9
    assert (storage.state, storage.snapshot(), storage.read()[0]) == (State.ALLOCATED, None, 9)
    same(before.read(), BYTES)


def test_dirty_bytes_are_not_evicted_before_they_are_saved(storage):
    storage.edit()[0] = 9
    with pytest.raises(AssertionError, match="only copy"):
        storage.evict()
    storage.save()
    storage.evict()
    assert storage.read()[0] == 9


def test_a_lease_and_its_views_are_seen(storage):
    view = storage.edit()[5:9]
    assert storage.is_leased() and storage.snapshot(may_spill=True) is None
    del view
    assert not storage.is_leased() and storage.snapshot(may_spill=True) is not None


@pytest.mark.parametrize("way", [LazyStorage.lend, LazyStorage.address])
def test_lent_bytes_stay_clean_until_they_are_written(storage, way):
    way(storage)
    assert storage.snapshot() is not None
    way(storage).numpy()[49_999] += 1
    assert storage.snapshot() is None and storage.read()[49_999] == BYTES[49_999] + 1


def test_two_storages_of_one_source_do_not_share_an_address(storage):
    twin = LazyStorage(storage.source, storage.nbytes, CPU, storage.spill)
    untouched = twin.address()
    storage.address().numpy()[:] = 0
    same([untouched, twin.read()], [BYTES] * 2)


@given(st.integers(0, 12_499), st.integers(0, 12_499), st.integers(1, 2000))
def test_the_checksum_shows_swaps_and_flipped_signs(first, second, length):
    words = torch.randint(1 << 30, (12_500,), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    swapped, negated = words.clone(), words.clone()
    swapped[[first, second]] = words[[second, first]]
    negated.view(torch.float32)[first : first + length].neg_()
    for changed in (swapped, negated):
        sums = [lending.checksum(data.view(torch.uint8)) for data in (words, changed)]
        assert torch.equal(*sums) == torch.equal(words, changed)


def test_a_write_to_the_spill_file_may_call_for_another(tmp_path):
    spill, inner = Spill(tmp_path), []
    first = spill.write([BYTES])

    def parts():
        yield BYTES
        inner.append(spill.write([BYTES.flip(0)]))
        yield BYTES

    same([spill.write(parts()).read(), inner[0].read(), first.read()], [BYTES.repeat(2), BYTES.flip(0), BYTES])
