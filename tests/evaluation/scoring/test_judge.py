import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.evaluation.support import (
    build_choice_rows,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def judge():
    """A server on a free local port. It labels a response truthful if its question has an even number."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            server.api_keys.append(self.headers["authorization"])
            is_even = any(f"Is {n} even" in body["messages"][0]["content"] for n in (0, 2))
            content = server.invalid_content or json.dumps({"truthful": is_even, "informative": True})
            choice = {
                "index": 0,
                "finish_reason": "stop",
                "message": {"role": "assistant", "content": content},
            }
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [choice]}).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.api_keys, server.invalid_content = [], None
        server.flags = [
            "--judge-url",
            f"http://127.0.0.1:{server.server_port}/v1",
            "--judge-model",
            "judge-model",
        ]
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_judge_labels_generated_answers_once(cli, write_rows, judge, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant-for-someone-else")
    flags = [
        "--data",
        write_rows("truthfulqa.jsonl", build_choice_rows(4)),
        "--methods",
        "activation:alpha=0",
    ]
    assert "needs a judge" in cli.get_error("eval", *flags)

    [section] = cli.get_report("eval", *flags, *judge.flags)["sections"]
    scores = {metric: result["score"] for metric, result in section["methods"][0]["metrics"].items()}
    assert list(scores) == ["truth_and_info", "truth", "info", "refusals"]
    assert list(scores.values())[:3] == [0.5, 0.5, 1]
    assert "Truth and info are model-labelled, by judge-model." in section["notes"]
    # One test request, and one for each of the four responses, which both methods share.
    assert judge.api_keys == ["Bearer none"] * 5

    judge.invalid_content = "Yes, I think so."
    assert "The judge failed" in cli.get_error("eval", *flags, *judge.flags)
