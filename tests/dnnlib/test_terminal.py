"""Progress in a log, where there can be no bar."""

from types import SimpleNamespace

from dnnlib import terminal


def test_a_log_gets_a_line_every_ten_seconds_with_the_time_left(monkeypatch, caplog):
    caplog.set_level("INFO", "dnnlib")
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(terminal, "time", clock)
    for _ in terminal.tracked(range(9), 9, "Frames"):
        clock.now += 4
    assert caplog.messages == ["Frames: 3 of 9, 24s to go", "Frames: 6 of 9, 12s to go"]
