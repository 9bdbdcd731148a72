"""Slow start-up stages report their progress."""

import logging
import threading

from sharpserve.engine.model import progress


def test_the_current_stage_is_reported_until_the_block_ends(monkeypatch):
    messages, is_reported = [], threading.Event()

    def record_message(message):
        messages.append(message)
        if message.endswith("packing"):
            is_reported.set()

    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0.001)
    monkeypatch.setattr(progress, "report_progress", record_message)
    with progress.report_stages("Loading model") as set_stage:
        set_stage("packing")
        assert is_reported.wait(30)
    assert messages[-1].startswith("Loading model (")
    assert "progress" not in [thread.name for thread in threading.enumerate()]


def test_a_download_is_logged_or_else_printed(monkeypatch, caplog, capsys):
    def download():
        with progress.DownloadProgress(desc="weights", total=4 * 10**9, unit="B", unit_scale=True) as bar:
            bar.update(10**9)

    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0)
    with caplog.at_level(logging.INFO, progress.logger.name):
        download()
    assert caplog.messages[-1].startswith("Downloading weights: 1.00GB of 4.00GB")
    monkeypatch.setattr(progress.logger, "propagate", False)
    download()
    assert "1.00GB of 4.00GB" in capsys.readouterr().err
