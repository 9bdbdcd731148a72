"""An engine in a child process gives the outputs of a local engine, and its failures reach the client."""

import os
import queue
import signal

import pytest

from sharpserve.engine.client.child_process import EngineProcess
from sharpserve.engine.client.process import ProcessEngineClient
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.outputs import Finished, Token
from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.engine.startup import build_engine
from sharpserve.errors import StartupError
from tests.support.engines import run_until_idle
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

CONTEXT_LENGTH = 2**15  # A request that fills it runs for minutes, so it can't finish before its abort.


def build_request(model, *, max_tokens=4, prompt=(1, 2, 3), **fields):
    sampling = SamplingParams(max_tokens=max_tokens, temperature=0, logprobs=2, ignore_eos=True)
    return EngineRequest(
        prompt=list(prompt), method=model.resolve_method("plain"), sampling=sampling, **fields
    )


def add_request(client, request):
    output_queue = queue.SimpleQueue()
    client.add_request(request, output_queue.put)
    return output_queue


def collect_outputs(output_queue):
    outputs = [output_queue.get(timeout=60)]
    while not (isinstance(outputs[-1], Finished) and outputs[-1].is_last):
        outputs.append(output_queue.get(timeout=60))
    return outputs


def test_a_child_process_matches_a_local_engine_and_fails_its_requests_when_killed(tmp_path):
    config = EngineConfig(
        model=save_tiny_model("llama", tmp_path / "model", max_position_embeddings=CONTEXT_LENGTH),
        profile_dir=str(tmp_path),
        device="cpu",
        kernels=False,
        kv_cache_tokens=2 * CONTEXT_LENGTH,
    )
    process = EngineProcess(config)
    client = ProcessEngineClient(process)
    client.start()
    try:
        engine, expected, fields = build_engine(config), [], {"confidence": True, "logprob_start_len": 1}
        engine.add_request(build_request(engine.model, **fields), expected.append)
        run_until_idle(engine)
        client.wait_until_ready()

        def generate_outputs(**fields):
            return collect_outputs(add_request(client, build_request(client.model, **fields)))

        actual = generate_outputs(**fields)
        assert list(map(type, actual)) == list(map(type, expected))
        for token, expected_token in zip(actual[1:-1], expected[1:-1], strict=True):
            assert (token.id, token.text) == (expected_token.id, expected_token.text)
            assert token.logprobs.logprob == pytest.approx(expected_token.logprobs.logprob, abs=1e-4)
            assert token.token_stats.score == pytest.approx(expected_token.token_stats.score, abs=1e-4)
        assert actual[-1].confidence.score == pytest.approx(expected[-1].confidence.score, abs=1e-4)

        outputs = generate_outputs(grammar=client.model.grammar_compiler.compile('start: "abcd"'))
        assert "".join(token.text for token in outputs[:-1]) == "abcd"
        assert generate_outputs(prompt=[10**6])[-1].error

        request = build_request(client.model, max_tokens=None)
        output_queue = add_request(client, request)
        assert isinstance(output_queue.get(timeout=60), Token)
        assert client.get_stats().running == {"plain": 1}
        client.abort_request(request)
        assert collect_outputs(output_queue)[-1].reason == "cancelled"
        assert client.get_stats().kv_pages_used == 0

        os.kill(process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)  # Signal delivery is asynchronous.
        # Together they exceed the socket's buffer, and `add_request` still returns.
        queues = [add_request(client, build_request(client.model, prompt=[1] * 200_000)) for _ in range(3)]
        os.kill(process.pid, signal.SIGKILL)
        queues.append(add_request(client, build_request(client.model)))
        assert all("engine has failed" in collect_outputs(output_queue)[-1].error for output_queue in queues)
        assert client.state == "dead"
    finally:
        client.stop()


def test_a_child_that_exits_during_startup_is_a_startup_error(tmp_path):
    process = EngineProcess(EngineConfig(model=str(tmp_path)))
    os.kill(process.pid, signal.SIGKILL)
    client = ProcessEngineClient(process)
    client.start()
    with pytest.raises(StartupError, match="exited with status -9"):
        client.wait_until_ready()
    assert client.state == "dead"
