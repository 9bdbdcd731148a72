import hashlib
import shutil

import pytest

from sharpserve.engine.request import SamplingParams
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.inference.response_cache import compute_digest, open_response_cache


def test_a_key_depends_only_on_json_values():
    expected = hashlib.sha256(b'[[1, 2], {"a": null, "b": 0.5}]').hexdigest()[:32]
    assert compute_digest((1, 2), {"b": 0.5, "a": None}) == expected
    with pytest.raises(TypeError):
        compute_digest(SamplingParams())


def test_entries_persist_and_are_never_replaced(tmp_path):
    entries = {"json": {"text": "é\n", "score": float("-inf")}, "bytes": b"\0\xff", "number": 2}
    with open_response_cache(str(tmp_path)) as cache:
        cache.add_entries(entries)
    with open_response_cache(str(tmp_path)) as cache:
        cache.add_entries({"number": 3})
        assert {key: cache[key] for key in entries} == entries
        assert "other" not in cache


def test_a_kill_during_a_write_keeps_every_committed_batch(tmp_path):
    """A copy of the open files, with the write-ahead log truncated, is what a killed process leaves."""
    log_name, commit_sizes = "responses.sqlite-wal", []
    with open_response_cache(str(tmp_path / "live")) as cache:
        for batch in "ab":
            cache.add_entries({f"{batch}1": 1, f"{batch}2": bytes(5000)})
            commit_sizes.append((tmp_path / "live" / log_name).stat().st_size)
        snapshot = shutil.copytree(tmp_path / "live", tmp_path / "snapshot")
    first_size, second_size = commit_sizes
    for size, expected in [
        (first_size - 1, ""),
        (first_size, "a"),
        (second_size - 1, "a"),
        (second_size, "ab"),
    ]:
        directory = shutil.copytree(snapshot, tmp_path / str(size))
        (directory / log_name).write_bytes((snapshot / log_name).read_bytes()[:size])
        with open_response_cache(str(directory)) as cache:
            assert [key for key in ("a1", "a2", "b1", "b2") if key in cache] == [
                batch + suffix for batch in expected for suffix in "12"
            ]
            cache.add_entries({"b1": 1})
            assert cache["b1"] == 1


def test_a_full_disk_gets_one_line_and_keeps_earlier_entries(tmp_path):
    def fill_disk():
        with open_response_cache(str(tmp_path)) as cache:
            cache.add_entries({"first": 1})
            cache._connection.execute("PRAGMA max_page_count = 8")
            cache.add_entries({"small": 2, "large": bytes(2**20)})

    with pytest.raises(EvaluationError, match=r"^Can't write to .*: database or disk is full\. .* resumes"):
        fill_disk()
    with open_response_cache(str(tmp_path)) as cache:
        assert [key for key in ("first", "small", "large") if key in cache] == ["first"]


def test_a_corrupt_file_is_reported_and_not_modified(tmp_path):
    path, content = tmp_path / "responses.sqlite", b"nonsense" * 100
    path.write_bytes(content)
    with pytest.raises(EvaluationError, match="sqlite is corrupt"), open_response_cache(str(tmp_path)):
        pass
    assert path.read_bytes() == content


def test_a_concurrent_run_in_the_same_directory_is_refused(tmp_path):
    with (
        open_response_cache(str(tmp_path)),
        pytest.raises(EvaluationError, match="Another run"),
        open_response_cache(str(tmp_path)),
    ):
        pass


def test_a_directory_that_cannot_be_created_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(EvaluationError, match="another --out"), open_response_cache(str(tmp_path / "file")):
        pass
