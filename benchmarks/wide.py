"""Secondary measurements over HTTP: request features, scaling, latency, startup time and memory.

python -m benchmarks.wide features --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import asyncio
import itertools
import random
import statistics
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.support.prompts import DEFAULT_TEXT, PromptGenerator, TextOption, create_natural_prompts
from benchmarks.support.servers import DEFAULT_MODEL, NO_SPECULATION, Server, run_server
from benchmarks.support.workloads import (
    WORKLOADS,
    Workload,
    build_messages,
    create_session,
    measure_throughput,
    send_one_request,
    send_request,
)
from sharpserve.evaluation.tasks.loading import load_data

app = typer.Typer(no_args_is_help=True)
Flags = Annotated[str, typer.Option(help="Flags for sharpserve serve.")]
METHODS = ("plain", "activation", "ndad")
FEATURES: dict[str, dict[str, Any]] = {
    "greedy, streamed": {},
    "not streamed": {"stream": False},
    "chat": {},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "top-k, top-p and penalties": {
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.9,
        "presence_penalty": 0.3,
        "repetition_penalty": 1.1,
    },
    "logprobs 5": {"logprobs": 5},
    "n = 4": {"temperature": 0.8, "n": 4},
}


def run_server_without_speculation(model: str, flags: str) -> AbstractContextManager[Server]:
    """Speculation's gain depends on the text, which would add noise to a comparison."""
    return run_server(model, f"{NO_SPECULATION} {flags}")


@app.command("workloads")
def measure_workloads(
    base_url: str,
    model: Annotated[str, typer.Argument(help="A suffix such as :ndad selects a method.")],
    workload: Annotated[list[str] | None, typer.Option(help="Default: single, batch and rag.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="If MODEL is only a served name.")] = None,
    text: TextOption = DEFAULT_TEXT,
) -> None:
    """The standard workloads against a running OpenAI-compatible server."""
    generate_prompt = create_natural_prompts(tokenizer or model.partition(":")[0], text)
    for name in workload or WORKLOADS:
        rate = measure_throughput(base_url, WORKLOADS[name].build_requests(generate_prompt), model=model)
        print(f"{name}: {rate:.1f} output tokens/s")


@app.command("features")
def measure_features(model: str = DEFAULT_MODEL, flags: Flags = "", text: TextOption = DEFAULT_TEXT) -> None:
    """Output tokens/s with each request feature, for 32 prompt tokens and 64 output tokens."""
    generate_prompt = create_natural_prompts(model, text)
    with run_server_without_speculation(model, flags) as server:
        for name, fields in FEATURES.items():
            rates = []
            for client_count in (1, 16 // fields.get("n", 1)):
                requests = Workload(client_count, 32, 64).build_requests(generate_prompt, chat=name == "chat")
                rates.append(measure_throughput(server.base_url, requests, **fields))
            print(f"{name}: {rates[0]:.1f} for one request, {rates[1]:.0f} for 16 sequences")


@app.command("overhead")
def measure_overhead(
    model: str = DEFAULT_MODEL, flags: Flags = "", text: TextOption = DEFAULT_TEXT, rounds: int = 8
) -> None:
    """Each method's extra time over `plain` for one client. Short interleaved runs cancel drift."""
    generate_prompt = create_natural_prompts(model, text)
    rates: dict[str, list[float]] = {method: [] for method in METHODS}
    with run_server_without_speculation(model, flags) as server:
        for _ in range(rounds):
            requests = Workload(1, 32, 32).build_requests(generate_prompt)
            for method, values in rates.items():
                values.append(
                    measure_throughput(server.base_url, requests, decoding=method, cache_salt=method)
                )
    for method in METHODS[1:]:
        overheads = [plain / rate - 1 for plain, rate in zip(rates["plain"], rates[method], strict=True)]
        spread = f"from {min(overheads):+.1%} to {max(overheads):+.1%}"
        print(f"{method}: {statistics.median(overheads):+.1%}, {spread}")


@app.command("scaling")
def measure_scaling(model: str = DEFAULT_MODEL, flags: Flags = "", text: TextOption = DEFAULT_TEXT) -> None:
    """Throughput by the number of clients, and prefill time by prompt length."""
    generate_prompt = create_natural_prompts(model, text)
    with run_server_without_speculation(model, flags) as server:
        for client_count in (1, 4, 16, 64):
            requests = Workload(client_count, 16, 48).build_requests(generate_prompt)
            rate = measure_throughput(server.base_url, requests)
            print(f"{client_count} clients: {rate:.0f} output tokens/s")
        for length in (16, 128, 1000, 8000):
            response = send_one_request(server.base_url, prompt=generate_prompt(length), max_tokens=1)
            print(f"{length} prompt tokens: {response.latency:.3f} s")


async def measure_gaps_during_prefill(base_url: str, generate_prompt: PromptGenerator) -> list[float]:
    """The inter-token latencies of four decoding requests, while a long prompt is prefilled."""
    async with create_session() as session:
        bodies = [{"prompt": generate_prompt(16), "max_tokens": 100} for _ in range(4)]
        decoding = asyncio.gather(*(send_request(session, base_url, body) for body in bodies))
        await asyncio.sleep(0.5)
        prefill = await send_request(session, base_url, {"prompt": generate_prompt(2048), "max_tokens": 1})
        return [
            later - earlier
            for response in await decoding
            for earlier, later in itertools.pairwise(response.chunk_times)
            if prefill.start_time < later < prefill.end_time
        ]


@app.command("latency")
def measure_latency(model: str = DEFAULT_MODEL, flags: Flags = "", text: TextOption = DEFAULT_TEXT) -> None:
    """Time to first token in a conversation's later turns, and inter-token latency during a long prefill."""
    generate_prompt = create_natural_prompts(model, text)
    with run_server_without_speculation(model, flags) as server:
        for method in METHODS[:2]:
            messages, delays = [], []
            for length in (2000, 24, 24, 24, 24, 24):
                messages += build_messages(generate_prompt(length))
                # `min_tokens` excludes EOS, which the text omits, so that the next prompt matches the cache.
                response = send_one_request(
                    server.base_url, messages=messages, max_tokens=32, min_tokens=32, decoding=method
                )
                messages.append({"role": "assistant", "content": response.text})
                delays.append(response.time_to_first_token)
            print(f"{method}: turn two {delays[1]:.3f} s, later turns {statistics.median(delays[2:]):.3f} s")
        gaps = asyncio.run(measure_gaps_during_prefill(server.base_url, generate_prompt))
    percentiles = statistics.quantiles(gaps, n=100, method="inclusive")
    print(f"Inter-token latency during prefill: p50 {percentiles[49]:.3f} s, p99 {percentiles[98]:.3f} s")


def read_megabytes(server: Server, field: str) -> int:
    lines = Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
    return round(next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6)


@app.command("footprint")
def measure_footprint(
    model: str = DEFAULT_MODEL, flags: Flags = "", text: TextOption = DEFAULT_TEXT, prompt_tokens: int = 8000
) -> None:
    """Startup time, the first requests' latency, idle CPU time, and memory with a long prompt (Linux)."""
    generate_prompt = create_natural_prompts(model, text)
    for method in ("plain", "activation") if prompt_tokens else ("activation",):
        with run_server(model, f"--decoding {method} {flags}") as server:
            print(f"{method}: ready in {server.startup_seconds:.1f} s")
            print(f"  resident: {read_megabytes(server, 'VmRSS')} MB")
            print(f"  peak while loading: {read_megabytes(server, 'VmHWM')} MB, mapped files included")
            for number in (1, 2, 3):
                response = send_one_request(server.base_url, prompt=generate_prompt(32), max_tokens=4)
                print(f"  time to first token of request {number}: {response.time_to_first_token:.3f} s")
            if prompt_tokens:
                Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # Resets VmHWM.
                send_one_request(server.base_url, prompt=generate_prompt(prompt_tokens), max_tokens=1)
                print(f"  peak during {prompt_tokens} prompt tokens: {read_megabytes(server, 'VmHWM')} MB")
            time.sleep(1)
            cpu_seconds = sum(server.process.cpu_times()[:2])
            time.sleep(3)
            print(f"  CPU time in 3 idle seconds: {sum(server.process.cpu_times()[:2]) - cpu_seconds:.2f} s")


@app.command("natural")
def measure_chat(questions: str, model: str = DEFAULT_MODEL, flags: Flags = "", count: int = 8) -> None:
    """One chat client, with and without speculative decoding. QUESTIONS is an evaluation task or file."""
    sample = random.Random(0).sample(load_data(questions).questions, count)
    requests = [[{"messages": build_messages(question.text), "max_tokens": 128} for question in sample]]
    for name, speculation_flags in (("without speculation", NO_SPECULATION), ("with speculation", "")):
        with run_server(model, f"{speculation_flags} {flags}") as server:
            for method in METHODS:
                fields = {"ignore_eos": False, "decoding": method, "cache_salt": method}
                rate = measure_throughput(server.base_url, requests, **fields)
                print(f"{method}, {name}: {rate:.1f} output tokens/s")


if __name__ == "__main__":
    app()
