"""The cost of confidence, grammars, tools, logprobs and the Responses API, against a plain chat stream.

    python -m benchmarks.api_features --model HuggingFaceTB/SmolLM2-360M-Instruct

Decode speed is the server's own mean inter-token latency, inverted, while the clients read their streams.
A longer prompt slows decoding by itself, so every case is padded to the same length. Speculation is off,
since its gain depends on the text, and JSON repeats itself more than prose does.
"""

import asyncio
import statistics

import aiohttp
import typer

from benchmarks.support.servers import DEFAULT_MODEL, NO_SPECULATION
from benchmarks.support.workloads import build_messages
from tests.support.api_client import CHAT, RESPONSES
from tests.support.server_process import read_metrics, start_server_process, sum_metric

QUESTION = "Invent many people, each with a name, an age and a short story."
PROMPT_TOKENS, OUTPUT_TOKENS = 288, 96

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}, "story": {"type": "string"}},
    "required": ["name", "age", "story"],
}
# Too many people to finish within OUTPUT_TOKENS.
SCHEMA = {
    "type": "object",
    "properties": {"people": {"type": "array", "items": PERSON, "minItems": 20}},
    "required": ["people"],
}
TOOLS = [{"type": "function", "function": {"name": "save_people", "parameters": SCHEMA}}]
FULL_LENGTH = {"ignore_eos": True}
CASES = {
    "plain chat": (CHAT, FULL_LENGTH),
    "plain chat again": (CHAT, FULL_LENGTH),  # Shows the noise.
    "confidence": (CHAT, FULL_LENGTH | {"confidence": True}),
    "json_schema": (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
    "tools, auto": (CHAT, {"tools": TOOLS, "min_tokens": OUTPUT_TOKENS}),
    "tools, required": (CHAT, {"tools": TOOLS, "tool_choice": "required"}),
    "logprobs, top 5": (CHAT, FULL_LENGTH | {"logprobs": True, "top_logprobs": 5}),
    "logprobs, top 20": (CHAT, FULL_LENGTH | {"logprobs": True, "top_logprobs": 20}),
    "Responses": (RESPONSES, FULL_LENGTH),
}


async def build_padded_body(session: aiohttp.ClientSession, route: str, fields: dict, length: int) -> dict:
    async with session.post("/tokenize", json={"messages": build_messages(QUESTION)} | fields) as response:
        padding_tokens = PROMPT_TOKENS - (await response.json())["count"]
    messages = build_messages(QUESTION + " Please" * padding_tokens)
    input_key, length_key = (
        ("input", "max_output_tokens") if route == RESPONSES else ("messages", "max_tokens")
    )
    body = {input_key: messages, length_key: length, "stream": True, "temperature": 0} | fields
    return body | ({"min_tokens": length} if "min_tokens" in fields else {})


async def measure_decode_rate(
    session: aiohttp.ClientSession, url: str, route: str, body: dict, client_count: int, length: int
) -> float:
    async def read_response() -> None:
        async with session.post(route, json=body) as response:
            await response.read()

    before = read_metrics(url)
    await asyncio.gather(*(read_response() for _ in range(client_count)))
    after = read_metrics(url)
    interval_count, seconds = (
        sum_metric(after, name) - sum_metric(before, name)
        for name in ("inter_token_latency_seconds_count", "inter_token_latency_seconds_sum")
    )
    if interval_count != client_count * (length - 1):
        raise RuntimeError(f"An output has fewer than {length} tokens for {body}")
    return client_count * interval_count / seconds


async def measure_cases(
    url: str, cases: dict, client_count: int, rounds: int, length: int
) -> dict[str, list[float]]:
    """The cases are interleaved, so that the machine's drift affects them equally."""
    rates: dict[str, list[float]] = {name: [] for name in cases}
    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        bodies = {
            name: await build_padded_body(session, route, fields, length)
            for name, (route, fields) in cases.items()
        }
        for _ in range(rounds + 1):
            for name, (route, _fields) in cases.items():
                rates[name].append(
                    await measure_decode_rate(session, url, route, bodies[name], client_count, length)
                )
    return {name: values[1:] for name, values in rates.items()}  # The first round fills the prefix cache.


def main(
    model: str = DEFAULT_MODEL,
    clients: int = 1,
    rounds: int = 5,
    new_tokens: int = OUTPUT_TOKENS,
    only: str = "",
    decoding: str = "activation",
) -> None:
    """--only keeps the plain chats, and the cases whose names contain its value."""
    cases = {name: case for name, case in CASES.items() if only in name or name.startswith("plain")}
    with start_server_process(model, *NO_SPECULATION.split(), "--decoding", decoding) as server:
        rates = asyncio.run(measure_cases(server.url, cases, clients, rounds, new_tokens))
    print(f"{model}, {clients} concurrent requests, median of {rounds} rounds")
    for name, runs in rates.items():
        ratios = [run / plain for run, plain in zip(runs, rates["plain chat"], strict=True)]
        print(f"{name:18} {statistics.median(runs):7.1f} tokens/s {statistics.median(ratios) - 1:+7.1%}")


if __name__ == "__main__":
    typer.run(main)
