"""A server with default flags on a real GPU, where its engine runs in a child process."""

import json
import urllib.request

import pytest
import torch

from tests.support.server_process import start_server_process
from tests.support.tiny_models import save_tiny_model

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def stream_text(url, **fields):
    body = {"prompt": "Once upon a time", "max_tokens": 8, "ignore_eos": True, "stream": True} | fields
    request = urllib.request.Request(
        f"{url}/v1/completions", json.dumps(body).encode(), {"content-type": "application/json"}
    )
    with urllib.request.urlopen(request) as response:
        choices = [json.loads(line[6:])["choices"][0] for line in response if line.startswith(b"data: {")]
    return "".join(choice["text"] for choice in choices), choices[-1]["finish_reason"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="The child process needs a real GPU.")
def test_the_server_streams_on_the_fused_backend(tmp_path):
    model = save_tiny_model("qwen3", tmp_path)
    with start_server_process(model, "--dtype", "bfloat16", "--kv-cache-tokens", "2048") as server:
        assert "triton-fused backend)" in server.log
        for method in ("activation", "ndad"):
            text, finish_reason = stream_text(
                server.url, model=model, decoding=method, logit_bias={"66": 100}
            )
            assert (len(text), len(set(text)), finish_reason) == (8, 1, "length")
        schema = {"type": "json_schema", "json_schema": {"name": "value", "schema": {"enum": ["yes"]}}}
        assert stream_text(server.url, model=model, response_format=schema) == ('"yes"', "stop")
