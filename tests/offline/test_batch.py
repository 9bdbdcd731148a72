"""`sharpserve batch`, on a scripted engine and as a process that is killed."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import lock_descriptor
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from typer.testing import CliRunner

from sharpserve.cli import app
from sharpserve.engine.outputs import Finished, RequestStats
from tests.support.api_client import CHAT, COMPLETIONS, CONFIDENCE, RESPONSES, build_user_messages
from tests.support.server_process import wait_until

INPUT, OUTPUT = Path("requests.jsonl"), Path("results.jsonl")


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def format_request(custom_id, url=COMPLETIONS, **body):
    request = {"custom_id": custom_id, "method": "POST", "url": url, "body": body or {"prompt": "a"}}
    return json.dumps(request, ensure_ascii=False)


def write_input(*lines):
    INPUT.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8", errors="surrogateescape")


def run_batch(*flags, model="scripted", exit_code=0):
    """Returns standard error. A later -i or -o overrides the default."""
    arguments = ["batch", model, "-i", str(INPUT), "-o", str(OUTPUT), *flags]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == exit_code, result.stderr
    return result.stderr.splitlines()[-1]


def read_results():
    return [json.loads(line) for line in OUTPUT.read_bytes().splitlines()]


def read_custom_ids():
    return [result["custom_id"] for result in read_results()]


def test_each_route_gives_its_http_response(scripted_engine):
    question = build_user_messages("a")
    write_input(
        format_request("chat", CHAT, messages=question, model="alias:dola"),
        format_request("completion"),
        format_request("response", RESPONSES, input="a"),
        format_request("score", CONFIDENCE, messages=[*question, {"role": "assistant", "content": "b"}]),
    )
    assert run_batch("--served-model-name", "alias") == "results.jsonl has 4 results (4 new, 0 failed)."
    results = read_results()
    for result in results:
        assert list(result) == ["id", "custom_id", "response", "error"]
        assert list(result["response"]) == ["status_code", "request_id", "body"]
        assert (result["response"]["status_code"], result["error"]) == (200, None)
    chat, completion, response, score = (result["response"]["body"] for result in results)
    assert ChatCompletion.model_validate(chat).choices[0].message.content == "Hello there."
    assert chat["decoding"]["method"] == "dola"
    assert Completion.model_validate(completion).choices[0].text == "Hello there."
    assert Response.model_validate(response).output_text == "Hello there."
    assert (score["object"], score["score"]) == ("confidence", 0.75)


def test_an_invalid_line_gets_its_own_error_once(scripted_engine):
    invalid_lines = [
        ("{", None, "invalid_json"),
        ("{", None, "invalid_json"),
        ("[1]", None, "invalid_json"),
        (format_request("\udcff"), None, "invalid_json"),
        (format_request(None), None, "invalid_custom_id"),
        (format_request(7), None, "invalid_custom_id"),
        (format_request("first"), None, "duplicate_custom_id"),
        (format_request("a", "/v1/embeddings"), "a", "invalid_url"),
        (format_request("b", []), "b", "invalid_url"),
        (format_request("c").replace("POST", "GET"), "c", "invalid_method"),
        (json.dumps({"custom_id": "d", "url": CHAT}), "d", "invalid_body"),
    ]
    write_input(format_request("first"), *(line for line, _, _ in invalid_lines), format_request("last"))
    assert "13 results (13 new, 11 failed)" in run_batch()
    first, *errors, last = read_results()
    assert first["response"]["status_code"] == last["response"]["status_code"] == 200
    for line_number, (result, (_, custom_id, code)) in enumerate(zip(errors, invalid_lines, strict=True), 2):
        assert (result["custom_id"], result["response"], result["error"]["code"]) == (custom_id, None, code)
        assert result["error"]["message"].startswith(f"Line {line_number}: ")
    assert "13 results (0 new, 11 failed)" in run_batch()


@pytest.mark.parametrize(
    ("url", "body", "status_code", "param"),
    [
        (COMPLETIONS, {"prompt": "a", "temperature": 9}, 400, "temperature"),
        (COMPLETIONS, {"prompt": "a", "stream": True}, 400, "stream"),
        (COMPLETIONS, {"prompt": "a", "model": "gpt-4o"}, 404, "model"),
        (RESPONSES, {"input": "a", "previous_response_id": "resp_1"}, 400, "previous_response_id"),
    ],
)
def test_an_invalid_body_gets_the_error_response_of_its_route(scripted_engine, url, body, status_code, param):
    write_input(format_request("a", url, **body))
    assert "1 failed" in run_batch()
    response = read_results()[0]["response"]
    assert (response["status_code"], response["body"]["error"]["param"]) == (status_code, param)


def test_a_bom_crlf_and_blank_lines_do_not_change_the_requests(scripted_engine):
    first, second = format_request("\u00e9\u2028"), format_request("b")
    INPUT.write_bytes(f"\ufeff{first}\r\n\r\n  \r\n{second}".encode())
    assert "2 new, 0 failed" in run_batch()
    assert read_custom_ids() == ["\u00e9\u2028", "b"]
    write_input(second, format_request("c"), first)
    assert "3 results (1 new, 0 failed)" in run_batch()


@pytest.mark.parametrize("kept_byte_count", [0, 1, 30, 100, -1])
def test_it_resumes_after_a_partial_write(scripted_engine, kept_byte_count):
    write_input(*map(format_request, "abc"))
    run_batch()
    first, second, _ = OUTPUT.read_bytes().splitlines(keepends=True)
    OUTPUT.write_bytes(first + second[:kept_byte_count])
    assert "3 results (2 new" in run_batch()
    assert OUTPUT.read_bytes().startswith(first)
    assert (read_custom_ids(), len(scripted_engine.requests)) == (list("abc"), 5)


def test_it_appends_to_a_reformatted_output_without_a_final_newline(scripted_engine):
    write_input(*map(format_request, "ab"))
    run_batch()
    OUTPUT.write_text(json.dumps(read_results()[0]))
    assert "2 results (1 new" in run_batch()
    assert read_custom_ids() == list("ab")


def test_results_of_another_input_or_model_are_not_resumed(scripted_engine):
    write_input(format_request("a"))
    run_batch()
    content = OUTPUT.read_bytes()
    assert "Line 1 of results.jsonl is not a result of" in run_batch(model="other", exit_code=1)
    write_input(format_request("a", prompt="edited"))
    assert "Line 1 of results.jsonl is not a result of" in run_batch(exit_code=1)
    assert OUTPUT.read_bytes() == content


@pytest.mark.parametrize("content", [b"notes", b"notes\n", b"[]\n", b'{"id":"batch_req_other"}'])
def test_an_unrelated_output_file_is_not_modified(content):
    write_input(format_request("a"))
    OUTPUT.write_bytes(content)
    assert "is not a result of" in run_batch(exit_code=1)
    assert OUTPUT.read_bytes() == content


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o requests.jsonl", "is the input file"),
        ("-o link.jsonl", "is the input file"),
        ("-o .", "must be a regular file"),
        ("-o missing/results.jsonl", "Can't write to missing/results.jsonl: No such file"),
        ("-i missing.jsonl", "Can't read missing.jsonl: No such file"),
        ("-i .", "must be a regular file"),
        ("-i utf16.jsonl", "has no request in the Batch format (UTF-8 JSONL). Line 1: "),
    ],
)
def test_an_unusable_file_is_reported_before_the_model_loads(flags, message):
    write_input(format_request("a"))
    os.link(INPUT, "link.jsonl")
    Path("utf16.jsonl").write_text(format_request("a"), encoding="utf-16")
    assert message in run_batch(*flags.split(), exit_code=1)
    assert (INPUT.read_text(), OUTPUT.exists()) == (format_request("a") + "\n", False)


def test_a_second_run_on_one_output_is_rejected():
    write_input(format_request("a"))
    with OUTPUT.open("wb") as file:
        assert lock_descriptor(file.fileno())
        assert "Another run is writing to results.jsonl" in run_batch(exit_code=1)


def test_it_resumes_after_a_failed_write(scripted_engine):
    write_input(*map(format_request, "abcd"))
    # As on a full disk, one write is partial and the next one fails.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        message = run_batch(exit_code=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert message.startswith("error: Can't write to results.jsonl: File too large.")
    assert OUTPUT.stat().st_size == 1000
    run_batch()
    assert read_custom_ids() == list("abcd")


def test_requests_are_retried_if_the_engine_died(scripted_engine, monkeypatch):
    write_input(format_request("a"))
    with monkeypatch.context() as patch:
        failure = Finished("error", RequestStats(), "The engine has failed.")
        patch.setattr(scripted_engine, "state", "dead")
        patch.setattr(scripted_engine, "add_request", lambda request, on_output: on_output(failure))
        assert "The engine has failed" in run_batch(exit_code=1)
    assert "1 results (1 new, 0 failed)" in run_batch()


@pytest.mark.slow
def test_it_resumes_after_sigkill(tiny_model):
    custom_ids = [str(index) for index in range(120)]
    write_input(*(format_request(name, prompt=name, max_tokens=4, ignore_eos=True) for name in custom_ids))
    flags = ["--no-kernels", "--decoding", "plain", "--kv-cache-tokens", "2048", "--profile-dir", "profiles"]
    command = [sys.executable, "-m", "sharpserve", "batch", tiny_model, "-i", INPUT, "-o", OUTPUT, *flags]
    with subprocess.Popen([*command, "--max-num-seqs", "1"]) as process:
        try:
            wait_until(
                lambda: process.poll() is not None or (OUTPUT.exists() and b"\n" in OUTPUT.read_bytes()), 300
            )
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    saved_content = OUTPUT.read_bytes().rpartition(b"\n")[0]
    saved_count = len(saved_content.splitlines())
    assert 0 < saved_count < len(custom_ids)
    assert f"({len(custom_ids) - saved_count} new, 0 failed)" in run_batch(*flags, model=tiny_model)
    assert OUTPUT.read_bytes().startswith(saved_content)
    assert sorted(read_custom_ids()) == sorted(custom_ids)
