import time
from itertools import accumulate, count

from llama_export import progress


def test_redirected_progress_is_a_line_now_and_then(monkeypatch, caplog):
    monkeypatch.setattr(progress, "monotonic", count(step=4).__next__)
    caplog.set_level("INFO", "llama_export")
    assert list(progress.track(range(8), "Writing", 8)) == list(range(8))
    assert caplog.messages == ["Writing", "  38% after 12 s, about 20 s left", "  75% after 24 s, about 8 s left"]


def test_a_models_ends_do_not_pass_for_layers(monkeypatch, caplog):
    monkeypatch.setattr(progress, "monotonic", accumulate([0, 60, 1800, 1800, 1800, 60]).__next__)
    caplog.set_level("INFO", "llama_export")
    list(progress.track(range(5), "Writing", 5, ends=True))
    assert caplog.messages[1:] == [
        "  20% after 60 s",
        "  40% after 31 min, about 1 h 1 min left",
        "  60% after 1 h 1 min, about 31 min left",
        "  80% after 1 h 31 min, about 60 s left",
        "  100% after 1 h 32 min",
    ]


def test_a_terminals_bar_shows_the_time_left(monkeypatch, caplog, capsys):
    monkeypatch.setattr(progress, "monotonic", count(step=4).__next__)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    caplog.set_level("INFO", "llama_export")
    shown, deadline = "", time.monotonic() + 20
    for item in progress.track(range(4), "Writing", 4):
        while item == 2 and "left" not in shown and time.monotonic() < deadline:  # a thread redraws it
            time.sleep(0.02)
            shown += capsys.readouterr().err
    assert "about 8 s left" in shown
