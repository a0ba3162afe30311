"""The ring, and the queue of loads that pass through it."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace.backends import backend_for
from headrace.tensors.file import File, Range
from headrace.tensors.layout import CPU, PAGE
from headrace.tensors.source import Stored
from headrace.transfer.batch import Batch, Route
from headrace.transfer.ledger import Ledger
from headrace.transfer.ring import Ring
from headrace.transfer.streamer import Streamer

PART = 2 * PAGE


@given(st.lists(st.integers(1, 5 * PAGE) | st.none(), max_size=40), st.randoms())
def test_spans_never_overlap_and_are_free_once_no_tensor_points_into_them(steps, chance):
    ring, live = Ring(torch.zeros(16 * PAGE, dtype=torch.uint8)), {}
    for mark, nbytes in enumerate(steps):
        if nbytes is None and live:
            del live[chance.choice(list(live))]
        elif nbytes and (taken := ring.take(nbytes)):
            live[mark] = taken[0].fill_(mark)[nbytes // 2 :]
            del taken
        assert all(view.eq(mark).all() for mark, view in live.items())
    live.clear()
    assert ring.take(16 * PAGE)


@pytest.fixture
def loads(tmp_path):
    """A streamer with room for three of eight batches, and a check that receives one."""
    (tmp_path / "file").write_bytes(content := random.Random(0).randbytes(8 * PART))
    file, ledger = File(tmp_path / "file"), Ledger()
    batches = [Batch([Stored([Range(file, at * PART, PART)])], Route.RAM) for at in range(8)]
    streamer = Streamer(backend_for(CPU, False), ledger, "auto")
    streamer.open(3 * PART, 0)

    def receive(at):
        foreseen = streamer.claim(batches[at])
        streamer.top_up()
        span = streamer.receive()
        assert bytes(batches[at].part(span, batches[at].origins[0]).numpy()) == content[at * PART :][:PART]
        return foreseen, span

    yield streamer, batches, ledger, receive
    streamer.close()


def test_a_right_forecast_reads_each_batch_once_and_ahead(loads):
    streamer, batches, ledger, receive = loads
    streamer.follow(iter(batches))
    streamer.top_up()
    assert ledger.bytes_read == 3 * PART
    assert all(receive(at)[0] for at in range(8))
    assert (ledger.bytes_read, ledger.misses, ledger.ram.peak) == (8 * PART, 0, 3 * PART)


def test_a_wrong_forecast_costs_only_reads(loads):
    streamer, batches, ledger, receive = loads
    streamer.follow(iter(batches[:3]))
    streamer.top_up()
    assert not any(receive(at)[0] for at in (2, 7, 0))
    assert (ledger.misses, ledger.ram.peak) == (2, 3 * PART)


def test_a_new_schedule_keeps_what_is_under_way_and_makes_room_for_what_is_first(loads):
    streamer, batches, ledger, receive = loads
    streamer.schedule(batches[:3])
    streamer.top_up()
    streamer.schedule([batches[2], batches[1]])
    receive(2)
    assert ledger.bytes_read == 3 * PART
    streamer.schedule(batches[3:6])
    streamer.top_up()
    streamer.schedule([batches[7], *batches[3:6]])
    for at in (7, 3, 4, 5):
        receive(at)
    assert (ledger.misses, ledger.ram.peak) == (0, 3 * PART)


def test_leases_that_fill_the_ring_stay_right(loads):
    streamer, _, ledger, receive = loads
    spans = [receive(at)[1] for at in range(4)]
    assert streamer.overflowed and len({span.data_ptr() for span in spans}) == 4
    del spans
    assert ledger.ram.held == 3 * PART


def test_a_batch_refuses_bytes_that_it_does_not_have(loads):
    _, batches, _, receive = loads
    with pytest.raises(KeyError):
        batches[0].part(receive(0)[1], batches[1].origins[0])
