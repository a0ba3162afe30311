"""OpenMP's idle threads sleep only while a model keeps the disk busy."""

import threading
import time

from headrace.backends import disk
from headrace.runtime.policy import waiting
from headrace.transfer import openmp


def leaders():
    return [thread for thread in threading.enumerate() if thread.name == "headrace-openmp"]


def test_the_second_team_comes_with_a_busy_disk_and_goes_when_the_model_rests(twins, monkeypatch):
    read_at, earlier = disk.read_at, set(leaders())
    monkeypatch.setattr(disk, "read_at", lambda *args: time.sleep(0.002) or read_at(*args))
    monkeypatch.setattr(waiting, "SHORTEST_LOOK", 1e-6)
    monkeypatch.setattr(waiting, "BUSY_BEGINS", 1e-6)
    monkeypatch.setattr(openmp, "LOOK_EVERY", 0.3)
    twins(budget=2.0).agree(times=3)
    assert earlier.issuperset(leaders())
    pair = twins(budget="min")
    pair.agree(times=3)
    (leader,) = set(leaders()) - earlier
    leader.join(60)
    assert not leader.is_alive()
    pair.agree()
