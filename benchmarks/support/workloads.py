"""The standard workloads, and a load generator for any OpenAI-compatible server."""

import asyncio
import json
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.support.prompts import PromptGenerator

Body = dict[str, Any]
ClientRequests = list[list[Body]]  # For each concurrent client, the bodies that it sends in sequence.


@dataclass(frozen=True)
class Workload:
    client_count: int
    prompt_tokens: int
    output_tokens: int
    requests_per_client: int = 1

    def build_requests(self, generate_prompt: PromptGenerator, *, chat: bool = False) -> ClientRequests:
        def build_body() -> Body:
            prompt = generate_prompt(self.prompt_tokens)
            content = {"messages": build_messages(prompt)} if chat else {"prompt": prompt}
            return {**content, "max_tokens": self.output_tokens}

        return [[build_body() for _ in range(self.requests_per_client)] for _ in range(self.client_count)]


WORKLOADS = {
    "single": Workload(1, 128, 128),
    "batch": Workload(16, 128, 128),
    "rag": Workload(4, 2048, 32),
}
WARM_UP = Workload(2, 16, 4)


@dataclass
class TimedResponse:
    start_time: float
    end_time: float = 0
    chunk_times: list[float] = field(default_factory=list)  # Only of the chunks that have text.
    text: str = ""
    output_tokens: int = 0

    @property
    def latency(self) -> float:
        return self.end_time - self.start_time

    @property
    def time_to_first_token(self) -> float:
        return self.chunk_times[0] - self.start_time

    @property
    def time_per_output_token(self) -> float:
        return (self.chunk_times[-1] - self.chunk_times[0]) / (self.output_tokens - 1)


def build_messages(content: str) -> list[Body]:
    return [{"role": "user", "content": content}]


def create_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(total=3600), connector=aiohttp.TCPConnector(limit=0)
    )


async def send_request(session: aiohttp.ClientSession, base_url: str, body: Body) -> TimedResponse:
    """Greedy, streamed and with `ignore_eos`, unless `body` sets those fields."""
    body = {"stream": True, "temperature": 0, "ignore_eos": True} | body
    if body["stream"]:
        body["stream_options"] = {"include_usage": True}
    result = TimedResponse(time.perf_counter())
    route = "chat/completions" if "messages" in body else "completions"
    async with session.post(f"{base_url}/{route}", json=body) as response:
        if response.status != 200:
            raise RuntimeError(f"{route} returned status {response.status}: {await response.text()}")
        if not body["stream"]:
            result.output_tokens = (await response.json())["usage"]["completion_tokens"]
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise RuntimeError(chunk["error"])
            if usage := chunk.get("usage"):
                result.output_tokens = usage["completion_tokens"]
            for choice in chunk["choices"]:
                if text := choice.get("text") or choice.get("delta", {}).get("content"):
                    result.chunk_times.append(time.perf_counter())
                    result.text += text
    result.end_time = time.perf_counter()
    expected_tokens = body["max_tokens"] * body.get("n", 1)
    if body["ignore_eos"] and result.output_tokens != expected_tokens:
        raise RuntimeError(f"Expected {expected_tokens} output tokens, and got {result.output_tokens}.")
    return result


def run_clients(base_url: str, requests: ClientRequests, **fields: Any) -> list[TimedResponse]:
    """`fields` are added to each body."""

    async def run_client(session: aiohttp.ClientSession, bodies: list[Body]) -> list[TimedResponse]:
        return [await send_request(session, base_url, body | fields) for body in bodies]

    async def run_all() -> list[list[TimedResponse]]:
        async with create_session() as session:
            return await asyncio.gather(*(run_client(session, bodies) for bodies in requests))

    return [response for responses in asyncio.run(run_all()) for response in responses]


def post_concurrently(url: str, bodies: list[Body]) -> None:
    """Reads each response to its end, and discards it."""

    async def post_body(session: aiohttp.ClientSession, body: Body) -> None:
        async with session.post(url, json=body) as response:
            content = await response.read()
        if response.status != 200 or b'data: {"error"' in content:
            raise RuntimeError(f"{url} returned status {response.status}: {content[-500:]!r}")

    async def post_all() -> None:
        async with create_session() as session:
            await asyncio.gather(*(post_body(session, body) for body in bodies))

    asyncio.run(post_all())


def send_one_request(base_url: str, **body: Any) -> TimedResponse:
    return run_clients(base_url, [[body]])[0]


def compute_duration(responses: Sequence[TimedResponse]) -> float:
    start_time = min(response.start_time for response in responses)
    return max(response.end_time for response in responses) - start_time


def measure_throughput(base_url: str, requests: ClientRequests, **fields: Any) -> float:
    """Output tokens per second of wall time, prefill included."""
    responses = run_clients(base_url, requests, **fields)
    return sum(response.output_tokens for response in responses) / compute_duration(responses)


def format_ratio(values: Sequence[float], baseline_values: Sequence[float]) -> str:
    """The median and the range of the ratios within each repeat, which cancel the machine's drift."""
    ratios = [value / baseline for value, baseline in zip(values, baseline_values, strict=True)]
    spread = f" [{min(ratios):.2f}, {max(ratios):.2f}]" if len(ratios) > 1 else ""
    return f"{statistics.median(ratios):.2f}x{spread}"
