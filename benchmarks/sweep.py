"""Times every feature through every interface, with the engine in this process and default flags.

    python -m benchmarks.sweep --text articles.txt --questions popqa

The rows that the model computes, and the share of the time outside its forward passes, hardly depend on the
machine's load. They show redundant work and overhead where the rates are too noisy to.
"""

import io
import json
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

import typer

import sharpserve
from benchmarks.api_features import SCHEMA, TOOLS
from benchmarks.support.prompts import DEFAULT_TEXT, PromptGenerator, TextOption, create_natural_prompts
from benchmarks.support.workloads import Body, build_messages, post_concurrently
from sharpserve import cli
from sharpserve.decoding.registry import METHODS
from sharpserve.engine.backends.cpu.model import CpuBackend
from sharpserve.engine.client.threaded import ThreadedEngineClient
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.startup import build_engine
from sharpserve.server.config import ServerConfig
from sharpserve.server.launch import create_listener
from sharpserve.server.lifecycle import Server
from sharpserve.server.state import ServerState

PROMPT_TOKENS, OUTPUT_TOKENS = 64, 32
FEATURES: dict[str, Body] = {
    "chat": {},
    "completions": {},
    "Responses": {},
    "top-p": {"temperature": 0.8, "top_p": 0.9},
    "logprobs": {"logprobs": True, "top_logprobs": 5},
    "n of 4": {"temperature": 0.8, "n": 4},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    "tools": {"tools": TOOLS, "tool_choice": "required"},
    "confidence": {"confidence": True},
    "grounding": {"grounding": True},
    "scoring": {"grounding": True},
    **{name: {"decoding": name} for name in METHODS if name != "activation"},
}
ROUTES = {"completions": "completions", "Responses": "responses", "scoring": "confidence"}
# Further (clients, prompt tokens) for a feature.
SIZES = {"chat": [(64, 16), (1, 8000)], "grounding": [(1, 2000)], "ndad": [(1, 2000)], "scoring": [(1, 2000)]}


@contextmanager
def report_case(name: str) -> Iterator[None]:
    """Prints a row of the table. If the block loads a model, the measurement starts after that."""
    passes: list[tuple[int, float]] = []
    run_forward, initialize_engine, start_time = CpuBackend.forward, Engine.__init__, time.perf_counter()

    def run_timed_forward(backend: CpuBackend, batch: Any, states: Any) -> None:
        forward_start_time = time.perf_counter()
        run_forward(backend, batch, states)
        passes.append((len(batch.tokens), time.perf_counter() - forward_start_time))

    def initialize_and_restart(*arguments: Any) -> None:
        nonlocal start_time
        initialize_engine(*arguments)
        passes.clear()
        start_time = time.perf_counter()

    with (
        patch.object(CpuBackend, "forward", run_timed_forward),
        patch.object(Engine, "__init__", initialize_and_restart),
        redirect_stdout(io.StringIO()),
    ):
        yield
    seconds = time.perf_counter() - start_time
    row_count, forward_seconds = map(sum, zip(*passes, strict=True))
    cells = (name, f"{seconds:.2f}", len(passes), row_count, f"{1 - forward_seconds / seconds:.0%}")
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def build_body(feature: str, generate_prompt: PromptGenerator, prompt_tokens: int) -> Body:
    text, fields = generate_prompt(prompt_tokens), {"temperature": 0, "stream": True} | FEATURES[feature]
    messages = build_messages(text)
    if feature in ("grounding", "grounded", "context", "scoring"):
        messages, fields = build_messages("Summarize this."), fields | {"documents": [text]}
    if feature == "scoring":
        answer = {"role": "assistant", "content": generate_prompt(OUTPUT_TOKENS)}
        return {"messages": [*messages, answer], "documents": [text], **FEATURES[feature]}
    fields["ignore_eos"] = feature not in ("schema", "tools", "rerank", "grounded")
    if feature == "Responses":
        return {"input": messages, "max_output_tokens": OUTPUT_TOKENS, **fields}
    content = {"prompt": text} if feature == "completions" else {"messages": messages}
    return {"max_tokens": OUTPUT_TOKENS, **content, **fields}


@contextmanager
def serve_in_thread(model: str) -> Iterator[str]:
    engine = ThreadedEngineClient(partial(build_engine, EngineConfig(model=model)))
    server, listener = Server(ServerState(ServerConfig(), engine)), create_listener("127.0.0.1", 0)
    base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
    thread = threading.Thread(target=server.serve_on, args=(listener,))
    thread.start()
    try:
        engine.wait_until_ready()
        yield base_url
    finally:
        server.request_shutdown()
        thread.join()


def measure_http(model: str, generate_prompt: PromptGenerator, features: list[str]) -> None:
    """The clients have their own process, so that they don't hold this one's GIL."""
    context = multiprocessing.get_context("spawn")
    with serve_in_thread(model) as base_url, ProcessPoolExecutor(1, context) as executor:
        for feature in features:
            url = f"{base_url}/{ROUTES.get(feature, 'chat/completions')}"
            executor.submit(post_concurrently, url, [build_body(feature, generate_prompt, 8)]).result()
            for client_count, length in ((1, PROMPT_TOKENS), (16, PROMPT_TOKENS), *SIZES.get(feature, ())):
                bodies = [build_body(feature, generate_prompt, length) for _ in range(client_count)]
                with report_case(f"{feature}, {client_count} x {length}"):
                    executor.submit(post_concurrently, url, bodies).result()


def measure_llm(model: str, generate_prompt: PromptGenerator) -> None:
    bodies = [build_body("chat", generate_prompt, 16) for _ in range(64)]
    with report_case("`LLM`, 64 x 16"), sharpserve.LLM(model) as llm:
        llm.chat([body | {"stream": False} for body in bodies], progress=False)


def measure_commands(
    model: str, generate_prompt: PromptGenerator, questions: str, commands: list[str], directory: Path
) -> None:
    bodies = [build_body("chat", generate_prompt, 16) | {"stream": False} for _ in range(64)]
    lines = (
        json.dumps({"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions", "body": body})
        for index, body in enumerate(bodies)
    )
    (directory / "input.jsonl").write_text("\n".join(lines))
    data_flags = ["--data", questions, "--methods", "activation", "--limit", "64"]
    flags = {
        "batch": ["--input-file", str(directory / "input.jsonl"), "--output-file", str(directory / "output")],
        "eval": [*data_flags, "--out", str(directory / "eval")],
        "calibrate": [
            *data_flags,
            "--out",
            str(directory),
            "--check",
            "none",
            "--profile-dir",
            str(directory),
        ],
    }
    for command in filter(flags.__contains__, commands):
        with report_case(f"`{command}`, 64 inputs"), redirect_stderr(io.StringIO()):
            cli.app([command, model, *flags[command]], standalone_mode=False)


def main(
    cases: Annotated[
        list[str] | None, typer.Argument(help="Features, LLM, batch, eval or calibrate.")
    ] = None,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    text: TextOption = DEFAULT_TEXT,
    questions: Annotated[str, typer.Option(help="A task or file, for eval and calibrate.")] = "popqa",
) -> None:
    cases = cases or [*FEATURES, "LLM", "batch", "eval", "calibrate"]
    generate_prompt = create_natural_prompts(model, text)
    print("| Case, clients x prompt tokens | Seconds | Passes | Rows | Outside the passes |")
    print("| --- | ---: | ---: | ---: | ---: |")
    if features := [name for name in cases if name in FEATURES]:
        measure_http(model, generate_prompt, features)
    if "LLM" in cases:
        measure_llm(model, generate_prompt)
    with tempfile.TemporaryDirectory() as directory:
        measure_commands(model, generate_prompt, questions, cases, Path(directory))


if __name__ == "__main__":
    typer.run(main)
