"""A soak test: many clients mix methods, disconnects and invalid requests on an undersized KV pool.

    python -m benchmarks.soak --seconds 600

Two more clients send oversized requests, and on Linux the server runs under a memory cap. It fails unless
every valid request completes, /health stays 200, every page and gauge returns to zero, and memory stays flat.
"""

import asyncio
import io
import json
import random
import statistics
import sys
import tempfile
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
import psutil
import typer
from pydantic_core import to_json

from tests.support.api_client import CHAT, COMPLETIONS, CONFIDENCE, RESPONSES
from tests.support.server_process import is_idle, read_metrics, start_server_process, sum_metric, wait_until
from tests.support.tiny_models import save_tiny_model

# The caches are small too, so that they are full, and evicting, early in the run.
FLAGS = (
    "--kv-cache-tokens 2048 --max-model-len 512 --entropy-cache-bytes 8000000 --response-store-bytes 200000"
)
MAX_MEMORY_GROWTH = 0.02
MEMORY_HEADROOM_BYTES = 2**30  # The cap, above what the server has allocated when it is ready.
OVERSIZED_CLIENT_COUNT = 2
JSON_HEADERS = {"content-type": "application/json"}

WORDS = ["river", "stone", "light", "paper", "\U0001f992", "north", "<|im_end|>", "seven", "green", "winter"]
SCHEMA = {"type": "object", "properties": {"size": {"enum": ["small", "large"]}}, "required": ["size"]}
TOOLS = [{"type": "function", "function": {"name": "order", "parameters": SCHEMA}}]
FEATURES: dict[str, list[dict]] = {
    CHAT: [
        {},
        {"n": 3},
        {"logprobs": True, "top_logprobs": 5},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        {"tools": TOOLS},
        {"tools": TOOLS, "tool_choice": "required"},
        {"confidence": True, "n": 2},
        {"min_confidence": 0.5},
    ],
    COMPLETIONS: [
        {},
        {"n": 2},
        {"echo": True, "logprobs": 1},
        {"stop": ["ing", " the"]},
        {"confidence": True},
    ],
    RESPONSES: [
        {},
        {"text": {"format": {"type": "json_object"}}},
        {"confidence": True},
        {"min_confidence": 0.5},
    ],
    CONFIDENCE: [{"stream": False}],
}
INVALID_FIELDS: list[dict] = [
    {"min_confidence": 2},
    {"decoding": "unknown"},
    {"logit_bias": {"99999999": 1}, "stream": True},  # /v1/confidence ignores the first, and can't stream.
    {"chat_template": "{{ 1 }}"},
    {"prompt": "", "messages": [], "input": []},
    dict.fromkeys(["prompt", "input"], "word " * 600) | {"messages": None},
]

OversizedRequest = tuple[str, dict, int]  # The route, the body and the expected status.


@dataclass
class SoakReport:
    outcomes: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    resident_bytes: list[float] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)

    @property
    def median_bytes_by_quarter(self) -> list[float]:
        samples = self.resident_bytes
        ends = [len(samples) * quarter // 4 for quarter in range(5)]
        return [statistics.median(samples[ends[quarter] : ends[quarter + 1]]) for quarter in range(4)]


async def fetch_method_names(session: aiohttp.ClientSession) -> list[str]:
    """Excludes `context` and `grounded`, which need sources."""
    async with session.get("/v1/models") as response:
        _, *method_models = (await response.json())["data"]
    names = [model["id"].rpartition(":")[2] for model in method_models]
    return [name for name in names if name not in ("context", "grounded")]


def build_random_request(rng: random.Random, methods: list[str]) -> tuple[str, dict]:
    [route] = rng.choices(list(FEATURES), [len(features) for features in FEATURES.values()])
    shared_prefix = WORDS[rng.randrange(3)] + " was here. " * 12
    text = shared_prefix * rng.randrange(2) + " ".join(rng.choices(WORDS, k=rng.randint(1, 50)))
    length = rng.randint(1, 64)
    question = {"role": "user", "content": text}
    body = {
        CONFIDENCE: {"messages": [question, {"role": "assistant", "content": text[-length:]}]},
        CHAT: {"messages": [question], "max_tokens": length},
        COMPLETIONS: {"prompt": text, "max_tokens": length},
        RESPONSES: {"input": text, "max_output_tokens": length},
    }[route]
    options = {
        "decoding": rng.choice(methods),
        "stream": rng.random() < 0.6,
        "temperature": rng.choice([0, 1]),
        "seed": rng.randrange(2**32),
        "cache_salt": rng.choice(["", "tenant"]),
    }
    has_detector = "rerank" in methods
    features = [feature for feature in FEATURES[route] if has_detector or "min_confidence" not in feature]
    return route, body | options | rng.choice(features)


def is_complete(route: str, body: dict, text: str) -> bool:
    lines = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith(("data: {", "{"))]
    chunks = [json.loads(line) for line in lines]
    if route == CONFIDENCE:
        return 0 <= chunks[0]["score"] <= 1
    if route == RESPONSES:
        return chunks[-1].get("response", chunks[-1]).get("status") in ("completed", "incomplete")
    choices = [choice for chunk in chunks for choice in chunk.get("choices", [])]
    finished = [choice["index"] for choice in choices if choice["finish_reason"]]
    return sorted(finished) == list(range(body.get("n", 1))) and text.endswith("[DONE]\n\n") == body["stream"]


async def run_client(
    session: aiohttp.ClientSession, rng: random.Random, deadline: float, report: SoakReport
) -> None:
    methods = await fetch_method_names(session)
    while time.monotonic() < deadline:
        route, body = build_random_request(rng, methods)
        kind = rng.choices(["valid", "invalid", "disconnected"], [7, 1, 2])[0]
        if kind == "invalid":
            body |= rng.choice(INVALID_FIELDS)
        try:
            # From well before the first token to well into the output.
            async with asyncio.timeout(10 ** rng.uniform(-2.5, 1) if kind == "disconnected" else None):
                async with session.post(route, json=body) as response:
                    text = await response.text()
        except TimeoutError:
            report.outcomes["disconnected"] += 1
            continue
        if kind == "invalid" and response.status == 400:
            report.outcomes["rejected"] += 1
        elif kind != "invalid" and response.status == 200 and is_complete(route, body, text):
            report.outcomes["completed"] += 1
        else:
            report.failures.append(f"{kind} {route} {body}: {response.status} {text[-300:]}")


def build_oversized_requests() -> list[OversizedRequest]:
    """Those that expect 200 are just within a limit."""
    question = [{"role": "user", "content": "river"}]
    echo = {"prompt": [100] * 480, "echo": True, "logprobs": 20, "max_tokens": 1, "decoding": "plain"}
    tool_call = {"function": {"name": "order", "arguments": json.dumps([{}] * 10**6)}}
    chain = {str(index): {"$ref": f"#/$defs/{index + 1}"} for index in range(6000)} | {"6000": {}}

    def build_schema_request(schema: dict) -> dict:
        response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
        return {"messages": question, "max_tokens": 8, "response_format": response_format}

    def build_object(property_count: int) -> dict:
        return {"type": "object", "properties": {f"p{index}": SCHEMA for index in range(property_count)}}

    requests = [
        (COMPLETIONS, echo | {"n": 128}, 400),
        (COMPLETIONS, echo | {"n": 100}, 200),
        (COMPLETIONS, echo | {"n": 100, "stream": True}, 200),
        (COMPLETIONS, {"prompt": [100], "n": 128, "logprobs": 20, "max_tokens": 500}, 400),
        (COMPLETIONS, {"prompt": [1] * 2_000_000}, 400),
        (COMPLETIONS, {"prompt": [[]] * 1_000_000}, 413),
        (CHAT, {"messages": [{"role": "user", "content": "river " * 1_000_000}]}, 400),
        (CHAT, {"messages": [*question, {"role": "assistant", "tool_calls": [tool_call]}]}, 413),
        (CHAT, build_schema_request(build_object(700)), 200),
        (CHAT, build_schema_request(build_object(5000)), 400),
        (CHAT, build_schema_request({"$defs": chain, "$ref": "#/$defs/0"}), 400),
    ]
    return [(route, {"stream": False} | body, status) for route, body, status in requests]


async def send_oversized_request(
    session: aiohttp.ClientSession, request: OversizedRequest, report: SoakReport
) -> None:
    route, body, expected_status = request
    body = body | {"user": uuid.uuid4().hex}  # A new cache partition, so that nothing is reused.
    async with session.post(route, data=io.BytesIO(to_json(body)), headers=JSON_HEADERS) as response:
        text = await response.text()
    if response.status == expected_status and (response.status != 200 or is_complete(route, body, text)):
        report.outcomes["oversized"] += 1
    else:
        report.failures.append(f"oversized {route} {str(body)[:200]}: {response.status} {text[-300:]}")


async def run_oversized_client(
    session: aiohttp.ClientSession,
    rng: random.Random,
    deadline: float,
    report: SoakReport,
    requests: list[OversizedRequest],
) -> None:
    while time.monotonic() < deadline:
        await send_oversized_request(session, rng.choice(requests), report)
        await asyncio.sleep(rng.random())


async def poll_health(session: aiohttp.ClientSession, deadline: float, report: SoakReport) -> None:
    while time.monotonic() < deadline:
        async with session.get("/health") as response:
            if response.status != 200:
                report.failures.append(f"/health: {response.status}")
        await asyncio.sleep(0.25)


async def sample_memory(url: str, seconds: float, report: SoakReport) -> None:
    sample_count = max(4, int(seconds // 2))
    for _ in range(sample_count):
        await asyncio.sleep(seconds / sample_count)
        metrics = await asyncio.to_thread(read_metrics, url)
        report.resident_bytes.append(metrics.get("process_resident_memory_bytes", 0))


async def run_load(
    url: str, seconds: float, clients: int, seed: int, oversized_requests: list[OversizedRequest]
) -> SoakReport:
    report = SoakReport()
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        # These requests are rare, so the allocator would otherwise reach its high-water mark late in the run.
        await asyncio.gather(
            *(send_oversized_request(session, request, report) for request in oversized_requests)
        )
        deadline = time.monotonic() + seconds
        tasks = [
            run_client(session, random.Random(f"{seed}/{index}"), deadline, report)
            for index in range(clients)
        ]
        tasks += [
            run_oversized_client(
                session, random.Random(f"{seed}/oversized/{index}"), deadline, report, oversized_requests
            )
            for index in range(OVERSIZED_CLIENT_COUNT)
        ]
        await asyncio.gather(
            sample_memory(url, seconds, report), poll_health(session, deadline, report), *tasks
        )
    return report


def cap_memory(pid: int) -> None:
    """Past RLIMIT_DATA an allocation fails, as it does on a full GPU."""
    process = psutil.Process(pid)
    _, hard_limit = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + MEMORY_HEADROOM_BYTES, hard_limit))


def run_soak(
    model: str, seconds: float, oversized_requests: list[OversizedRequest], clients: int = 64, seed: int = 0
) -> SoakReport:
    with start_server_process(model, *FLAGS.split()) as server:
        if sys.platform == "linux":
            cap_memory(server.process.pid)
        report = asyncio.run(run_load(server.url, seconds, clients, seed, oversized_requests))
        wait_until(lambda: is_idle(server.url))
        report.metrics = read_metrics(server.url)
        report.failures += [line for line in server.log.splitlines() if " ERROR " in line]
    return report


def main(model: str = "", seconds: float = 600, clients: int = 64, seed: int = 0) -> None:
    """With no --model, a tiny random Llama, which maximizes the request rate."""
    with tempfile.TemporaryDirectory() as directory:
        model = model or save_tiny_model("llama", directory, use_real_tokenizer=True)
        report = run_soak(model, seconds, build_oversized_requests(), clients, seed)
    print(
        f"requests: {dict(report.outcomes)}, failed: {len(report.failures)}", *report.failures[:5], sep="\n"
    )
    for name in (
        "generated_tokens_total",
        "preemptions_total",
        "kv_pages_used",
        "requests_running",
        "requests_waiting",
    ):
        print(f"{name}: {sum_metric(report.metrics, name):.0f}")
    memory = report.median_bytes_by_quarter
    print("median resident MiB by quarter:", *(f"{size / 2**20:.1f}" for size in memory))
    # The first quarter is warm-up: caches fill, and the allocator finds its high-water mark.
    if report.failures or memory[3] > memory[1] * (1 + MAX_MEMORY_GROWTH):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
