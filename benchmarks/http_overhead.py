"""The HTTP process's CPU time for each request and each streamed token, with a scripted engine process.

python -m benchmarks.http_overhead --streams 256 --step-ms 8
"""

import asyncio
import json
import multiprocessing
import socket
import statistics
import time
from functools import partial
from types import SimpleNamespace

import typer
from transformers import AutoTokenizer

from sharpserve.confidence.answer_scores import Confidence
from sharpserve.confidence.trace import TokenStats
from sharpserve.engine.client.channel import Channel
from sharpserve.engine.client.process import ProcessEngineClient
from sharpserve.engine.client.worker import Worker
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.logging_setup import configure_logging
from sharpserve.engine.outputs import Finished, RequestStats, SchedulerStats, Token
from tests.support.scripted_engine import build_served_model, serve_in_thread
from tests.support.server_process import SMOLLM

PROMPT_TOKENS = 128


class PacedEngine:
    """Once `batch_size` requests have arrived, emits one token for each of them every `step_seconds`."""

    run_steps = Engine.run_steps

    def __init__(self, batch_size, step_seconds):
        self.model = build_served_model(AutoTokenizer.from_pretrained(SMOLLM))
        (self._token_id,) = self.model.tokenizer.encode(" token", add_special_tokens=False)
        self._batch_size, self._step_seconds = batch_size, step_seconds
        self._callbacks = {}
        self._step_count = 0

    @property
    def is_busy(self):
        return len(self._callbacks) == self._batch_size

    def add_request(self, request, on_output, arrival_time):
        self._callbacks[request] = on_output

    def run_idle_task(self):
        return False

    def get_stats(self):
        return SchedulerStats({"plain": len(self._callbacks)}, {}, 0, 0, 0, 0, 0)

    def step(self, on_scheduled):
        time.sleep(self._step_seconds - time.perf_counter() % self._step_seconds)
        self._step_count += 1
        now = time.perf_counter()
        for request, on_output in self._callbacks.items():
            token_stats = TokenStats(-now % 1 - 1, now % 1, now % 7) if request.confidence else None
            on_output(Token(self._token_id, " token", None, False, now, False, token_stats))
        if self._step_count == request.sampling.max_tokens:
            for request, on_output in self._callbacks.items():
                confidence = Confidence(0.5, True) if request.confidence else None
                on_output(Finished("length", RequestStats(), confidence=confidence))
            self._callbacks, self._step_count = {}, 0


def run_engine(connection, batch_size, step_seconds):
    engine, channel = PacedEngine(batch_size, step_seconds), Channel(connection)
    channel.send(engine.model)
    channel.send(engine.get_stats())
    Worker(engine, channel).run()


def count_chunks(port, route, body, stream_count):
    """Send `body` on `stream_count` connections at once. Returns the number of chunks received."""
    payload = json.dumps(body)
    request = (
        f"POST {route} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        f"content-type: application/json\r\ncontent-length: {len(payload)}\r\n\r\n{payload}"
    )

    async def read_stream():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(request.encode())
        response = await reader.read()
        writer.close()
        assert b'"finish_reason":"length"' in response, response[-500:]
        return response.count(b"data: {")

    async def read_streams():
        return sum(await asyncio.gather(*(read_stream() for _ in range(stream_count))))

    return asyncio.run(read_streams())


def measure_case(send_burst, stream_count, token_count, rounds):
    """The cost of a token is the difference between long responses and responses of one token."""

    def measure_burst(max_tokens):
        start_time = time.process_time()
        chunk_count = send_burst(max_tokens)
        return (time.process_time() - start_time) / stream_count, chunk_count / stream_count

    measure_burst(1)
    request_seconds = statistics.median(measure_burst(1)[0] for _ in range(rounds))
    seconds, chunk_count = sorted(measure_burst(token_count) for _ in range(rounds))[rounds // 2]
    token_seconds = (seconds - request_seconds) / (token_count - 1)
    return f"{request_seconds * 1e3:.2f} | {token_seconds * 1e6:.1f} | {token_count / chunk_count:.2f}"


def main(streams: int = 256, tokens: int = 128, step_ms: float = 8, rounds: int = 3):
    configure_logging("WARNING")

    context = multiprocessing.get_context("fork")
    client_pool = context.Pool(1)
    parent_socket, child_socket = socket.socketpair()
    child = context.Process(target=run_engine, args=(child_socket, streams, step_ms / 1e3), daemon=True)
    child.start()
    child_socket.close()
    process = SimpleNamespace(config=EngineConfig(), channel=Channel(parent_socket), kill=child.kill)
    engine = ProcessEngineClient(process)

    text = " word" * PROMPT_TOKENS
    cases = {
        "Completions, token ids": ("/v1/completions", {"prompt": list(range(100, 100 + PROMPT_TOKENS))}),
        "Completions, text": ("/v1/completions", {"prompt": text}),
        "Completions, text, `confidence`": ("/v1/completions", {"prompt": text, "confidence": True}),
        "Chat": ("/v1/chat/completions", {"messages": [{"role": "user", "content": text}]}),
    }
    with client_pool, serve_in_thread(engine) as (_, url):
        engine.wait_until_ready()
        port = int(url.rpartition(":")[2])

        def count_chunks_in_pool(route, body, max_tokens):
            body = body | {"stream": True, "max_tokens": max_tokens}
            return client_pool.apply(count_chunks, (port, route, body, streams))

        print("| Case | ms per request | µs per token | Tokens per chunk |\n| --- | ---: | ---: | ---: |")
        for name, (route, body) in cases.items():
            send_burst = partial(count_chunks_in_pool, route, body)
            print(f"| {name} | {measure_case(send_burst, streams, tokens, rounds)} |")


if __name__ == "__main__":
    typer.run(main)
