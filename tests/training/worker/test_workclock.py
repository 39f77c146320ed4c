"""The clock that tells a rank's work from its waiting."""

import time
from unittest import mock

import torch

from training.worker.workclock import WorkClock

CPU = torch.device("cpu")


def test_a_simulated_gpu_sleeps_in_proportion_to_its_work_and_not_to_its_waits(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(time, "sleep", passing := lambda seconds: now.__setitem__(0, now[0] + seconds))
    clock = WorkClock(CPU, pace=0.25)
    for _ in range(600):
        passing(2)
        clock.hold_back()
        with clock.waiting():
            passing(5)
    assert clock.take() == (600 * 8, 600 * 5)


def test_an_all_reduce_that_is_under_way_is_not_counted_as_work(monkeypatch):
    """The card's own stream is busy for another second, and NCCL's for another ten."""
    now = [0.0]

    def passing(seconds):
        return lambda *_: now.__setitem__(0, now[0] + seconds)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(torch.cuda, "synchronize", passing(10))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: mock.Mock(synchronize=passing(1)))
    assert WorkClock(torch.device("cuda"), pace=1).lap() == 1
