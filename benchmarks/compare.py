"""Interleaved throughput comparisons. In each repeat, every target gets the same new requests.

python -m benchmarks.compare --baseline "vLLM=vllm serve {model} --port {port}"
python -m benchmarks.compare revision ../another-checkout
python -m benchmarks.compare offline
"""

import itertools
import json
import random
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import astuple, dataclass, replace
from functools import partial
from operator import truediv
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer
from transformers import AutoConfig

import sharpserve
from benchmarks.support.prompts import (
    CHAT_PROMPTS,
    DEFAULT_TEXT,
    PromptGenerator,
    TextOption,
    create_natural_prompts,
)
from benchmarks.support.roofline import Roofline
from benchmarks.support.servers import DEFAULT_MODEL, SERVE_COMMAND, Server
from benchmarks.support.workloads import (
    WARM_UP,
    WORKLOADS,
    ClientRequests,
    Workload,
    build_messages,
    compute_duration,
    format_ratio,
    measure_throughput,
    run_clients,
)
from sharpserve.evaluation.tasks.loading import load_data

MODELS = [DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
DEFAULT_OUTPUT = Path("build/bench.json")
SLOW_STARTUP_SECONDS = 40
QUESTION_CLIENT_COUNT, QUESTIONS_PER_CLIENT, MAX_ANSWER_TOKENS = 16, 2, 32

Targets = dict[str, Callable[[ClientRequests], float]]  # By label, a function that measures a rate.
Rates = dict[str, list[float]]  # By target, one value for each repeat.
Workloads = Annotated[list[str] | None, typer.Option(help="Default: single, batch and rag.")]
Repeats = Annotated[int, typer.Option(min=1)]
SingleRequests = Annotated[int, typer.Option(help="For `single`: speculation's gain varies by prompt.")]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@dataclass
class ServerTarget:
    """A server that runs only while it is measured."""

    command: str
    model: str
    generate_prompt: PromptGenerator
    keep_loaded: bool = False
    server: Server | None = None

    @contextmanager
    def activate(self, **fields: Any) -> Iterator[str]:
        """Afterwards it is stopped to free its memory, or paused if it is slow to start or `keep_loaded`."""
        self.server = self.server or Server(self.command, self.model)
        self.server.send_signal(signal.SIGCONT)
        run_clients(self.server.base_url, WARM_UP.build_requests(self.generate_prompt), **fields)
        yield self.server.base_url
        if self.keep_loaded or self.server.startup_seconds > SLOW_STARTUP_SECONDS:
            self.server.send_signal(signal.SIGSTOP)
        else:
            self.close()

    def measure_token_rate(self, requests: ClientRequests, **fields: Any) -> float:
        with self.activate(model=self.model, **fields) as base_url:
            return measure_throughput(base_url, requests, model=self.model, **fields)

    def measure_request_rate(self, requests: ClientRequests, **fields: Any) -> float:
        with self.activate(**fields) as base_url:
            responses = run_clients(base_url, requests, **fields)
        return len(responses) / compute_duration(responses)

    def close(self) -> None:
        if self.server:
            self.server.stop()
            self.server = None


def run_interleaved(
    title: str,
    targets: Targets,
    build_requests: Callable[[], ClientRequests],
    repeats: int,
) -> Rates:
    """The order is reversed in every second repeat, so that drift favours no target."""
    rates: Rates = {label: [] for label in targets}
    for repeat_index in range(repeats):
        requests = build_requests()
        for label in reversed(targets) if repeat_index % 2 else targets:
            rates[label].append(targets[label](requests))
            print(f"{title}, {label}: {rates[label][-1]:.4g}", file=sys.stderr, flush=True)
    return rates


def print_pair(title: str, unit: str, rates: Rates) -> None:
    medians = ", ".join(f"{label} {median(values):.4g}" for label, values in rates.items())
    baseline_values, values = rates.values()
    print(f"{title}: {medians} {unit}: {format_ratio(values, baseline_values)}", flush=True)


def get_workload(name: str, single_requests: int) -> Workload:
    if name not in WORKLOADS:
        raise typer.BadParameter(f"{name!r} is not a workload.", param_hint="--workload")
    return replace(WORKLOADS[name], requests_per_client=single_requests if name == "single" else 1)


def iter_question_requests(source: str) -> Iterator[ClientRequests]:
    """Chat requests whose outputs end at EOS. No question is repeated."""
    texts = list(dict.fromkeys(question.text for question in load_data(source).questions))
    random.Random(0).shuffle(texts)
    fields = {"max_tokens": MAX_ANSWER_TOKENS, "ignore_eos": False}
    while len(texts) >= QUESTION_CLIENT_COUNT * QUESTIONS_PER_CLIENT:
        yield [
            [{"messages": build_messages(texts.pop()), **fields} for _ in range(QUESTIONS_PER_CLIENT)]
            for _ in range(QUESTION_CLIENT_COUNT)
        ]
    raise ValueError(f"{source} has too few questions for --repeats.")


@app.command()
def revision(
    source_directory: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    model: str = DEFAULT_MODEL,
    workload: Workloads = None,
    method: str = "activation",
    text: TextOption = DEFAULT_TEXT,
    questions: Annotated[str, typer.Option(help="A task or file, for --workload questions.")] = "triviaqa",
    single_requests: SingleRequests = 4,
    repeats: Repeats = 5,
) -> None:
    """This source tree against another. `--workload questions` is short chat requests from 16 clients."""
    if not (source_directory / "sharpserve").is_dir():
        # Python would import the installed package, and this tree would be compared with itself.
        raise typer.BadParameter(f"{source_directory} has no sharpserve package.")
    generate_prompt = create_natural_prompts(model, text)
    other_command = f"env -C {shlex.quote(str(source_directory))} {SERVE_COMMAND}"
    with (
        closing(ServerTarget(other_command, model, generate_prompt, keep_loaded=True)) as other,
        closing(ServerTarget(SERVE_COMMAND, model, generate_prompt, keep_loaded=True)) as current,
    ):
        for name in workload or WORKLOADS:
            build_requests: Callable[[], ClientRequests]
            if name == "questions":
                unit, measure_rate = "requests/s", ServerTarget.measure_request_rate
                build_requests = partial(next, iter_question_requests(questions))
            else:
                unit, measure_rate = "output tokens/s", ServerTarget.measure_token_rate
                build_requests = partial(get_workload(name, single_requests).build_requests, generate_prompt)
            targets: Targets = {
                str(source_directory): partial(measure_rate, other, decoding=method),
                "current": partial(measure_rate, current, decoding=method),
            }
            print_pair(f"{name}, {method}", unit, run_interleaved(name, targets, build_requests, repeats))


@app.command()
def offline(
    model: str = DEFAULT_MODEL,
    method: str = "activation",
    text: TextOption = DEFAULT_TEXT,
    repeats: Repeats = 5,
) -> None:
    """`LLM.chat` against the same requests over HTTP: the batch workload as chat, without streaming."""
    generate_prompt, llm = create_natural_prompts(model, text), sharpserve.LLM(model)

    def measure_offline_rate(requests: ClientRequests) -> float:
        bodies = [body for [body] in requests]
        fields = {"max_tokens": bodies[0]["max_tokens"], "temperature": 0, "ignore_eos": True}
        start_time = time.perf_counter()
        completions = llm.chat([body["messages"] for body in bodies], decoding=method, **fields)
        duration = time.perf_counter() - start_time
        return sum(completion.usage.completion_tokens for completion in completions) / duration

    with closing(ServerTarget(SERVE_COMMAND, model, generate_prompt, keep_loaded=True)) as server:
        targets: Targets = {
            "HTTP": partial(server.measure_token_rate, decoding=method, stream=False),
            "LLM.chat": measure_offline_rate,
        }
        for measure_rate in targets.values():
            measure_rate(WARM_UP.build_requests(generate_prompt, chat=True))
        build_requests = partial(WORKLOADS["batch"].build_requests, generate_prompt, chat=True)
        rates = run_interleaved("batch", targets, build_requests, repeats)
    print_pair(f"batch, {method}", "output tokens/s", rates)


def iter_chat_requests(workload: Workload) -> Iterator[ClientRequests]:
    """Sampled answers that may end at EOS. Servers differ in their default truncation, so it is set."""
    fields = {"temperature": 0.7, "top_p": 1, "top_k": 0, "min_p": 0, "ignore_eos": False}
    bodies = (
        {"messages": build_messages(prompt), "max_tokens": workload.output_tokens, **fields}
        for prompt in itertools.cycle(CHAT_PROMPTS)
    )
    while True:
        yield [list(itertools.islice(bodies, workload.requests_per_client))]


def compare_with_baselines(
    model: str,
    workloads: dict[str, Workload],
    baseline_commands: dict[str, str],
    methods: list[str],
    text: str,
    repeats: int,
    *,
    int8: bool,
    keep_loaded: bool,
) -> Iterator[dict[str, Any]]:
    """Yields the result of each workload."""
    generate_prompt, config = create_natural_prompts(model, text), AutoConfig.from_pretrained(model)
    with ExitStack() as stack:

        def create_server(command: str, *, keep_loaded: bool = False) -> ServerTarget:
            return stack.enter_context(closing(ServerTarget(command, model, generate_prompt, keep_loaded)))

        targets: Targets = {
            name: create_server(command).measure_token_rate for name, command in baseline_commands.items()
        }
        variants = [("bf16", "", methods), ("int8", "--quantization int8", methods[:1] if int8 else [])]
        for variant, flags, variant_methods in variants:
            server = create_server(f"{SERVE_COMMAND} {flags}", keep_loaded=keep_loaded)
            for method in variant_methods:
                targets[f"{method}, {variant}"] = partial(
                    server.measure_token_rate, decoding=method, cache_salt=method
                )
        for name, workload in workloads.items():
            title = f"{Path(model).name.removeprefix('SmolLM2-').removesuffix('-Instruct')} {name}"
            samples = [astuple(Roofline.measure())]
            build_requests: Callable[[], ClientRequests] = partial(workload.build_requests, generate_prompt)
            if name == "chat":
                build_requests = partial(next, iter_chat_requests(workload))
            rates = run_interleaved(title, targets, build_requests, repeats)
            samples.append(astuple(Roofline.measure()))
            roofline = Roofline(*map(median, zip(*samples, strict=True)))
            yield {
                "title": title,
                "model": model,
                "workload": name,
                "machine": str(roofline),
                "limits": {
                    variant: roofline.compute_limit(config, workload, variant)
                    for variant in ("plain", "ndad", "int8")
                },
                "baselines": {label: rates.pop(label) for label in baseline_commands},
                "sharpserve": rates,
            }


def get_fastest_baseline(result: dict[str, Any], label: str) -> list[float]:
    """The rates to compare `label` with. Only int8 is compared with quantized baselines. Empty if none."""
    excluded_words = ("draft",) if "int8" in label else ("draft", "q8", "q4")
    rates = [
        values
        for name, values in result["baselines"].items()
        if not any(word in name.lower() for word in excluded_words)
    ]
    return max(rates, key=median, default=[])


def format_table(results: list[dict[str, Any]]) -> str:
    columns = []
    for result in results:
        cells = {name: f"{median(values):.3g}" for name, values in result["baselines"].items()}
        for label, values in result["sharpserve"].items():
            baseline = get_fastest_baseline(result, label)
            variant = next((word for word in ("int8", "ndad") if word in label), "plain")
            ratio = f"{format_ratio(values, baseline)}, " if baseline else ""
            cells[label] = f"{median(values):.3g} ({ratio}{median(values) / result['limits'][variant]:.0%})"
        cells |= {f"limit, {variant}": f"{limit:.3g}" for variant, limit in result["limits"].items()}
        columns.append(cells | {"machine": result["machine"]})
    labels = dict.fromkeys(label for cells in columns for label in cells)
    rows = [["Output tokens/s", *(result["title"] for result in results)], ["---"] * (len(results) + 1)]
    rows += [[label, *(cells.get(label, "") for cells in columns)] for label in labels]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot_ratios(results: list[dict[str, Any]], path: Path) -> None:
    from matplotlib import pyplot

    labels = list(dict.fromkeys(label for result in results for label in result["sharpserve"]))
    bar_width = 0.9 / len(labels)
    figure, axes = pyplot.subplots(figsize=(11, 3.6), layout="constrained")
    for label_index, label in enumerate(labels):
        offset = bar_width * (label_index - (len(labels) - 1) / 2)
        ratios = {
            column + offset: median(
                map(truediv, result["sharpserve"][label], get_fastest_baseline(result, label))
            )
            for column, result in enumerate(results)
            if label in result["sharpserve"]
        }
        bars = axes.bar(list(ratios), list(ratios.values()), 0.9 * bar_width, label=label)
        axes.bar_label(bars, fmt="%.1fx", fontsize=8)
    axes.axhline(1, color="black", linewidth=1, linestyle="--", label="fastest baseline, plain")
    axes.set_xticks(range(len(results)), [result["title"] for result in results])
    axes.set_ylabel("Output tokens/s, relative")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


@app.callback(invoke_without_command=True)
def main(
    context: typer.Context,
    baseline: Annotated[list[str] | None, typer.Option(help="NAME=COMMAND, with {model} and {port}.")] = None,
    model: Annotated[list[str] | None, typer.Option(help="Default: SmolLM2 360M and 1.7B.")] = None,
    workload: Annotated[
        list[str] | None, typer.Option(help="Default: single, batch and rag. Also chat.")
    ] = None,
    method: Annotated[list[str] | None, typer.Option(help="Default: activation and ndad.")] = None,
    int8: Annotated[bool, typer.Option(help="Also measure the first method in int8.")] = True,
    keep_loaded: Annotated[bool, typer.Option(help="Pause our servers, and don't restart them.")] = False,
    text: TextOption = DEFAULT_TEXT,
    single_requests: SingleRequests = 8,
    repeats: Repeats = 1,
    output: Annotated[Path, typer.Option(help="The results. The plot goes beside it.")] = DEFAULT_OUTPUT,
) -> None:
    """Without a command: each method against the baseline servers' plain decoding, and the roofline limit."""
    if context.invoked_subcommand:
        return
    commands = dict(option.split("=", 1) for option in baseline or [])
    workloads = {
        name: get_workload("single" if name == "chat" else name, single_requests)
        for name in workload or WORKLOADS
    }
    methods, results = method or ["activation", "ndad"], []
    output.parent.mkdir(parents=True, exist_ok=True)
    for model_name in model or MODELS:
        for result in compare_with_baselines(
            model_name, workloads, commands, methods, text, repeats, int8=int8, keep_loaded=keep_loaded
        ):
            results.append(result)
            output.write_text(json.dumps(results, indent=2))
    print(format_table(results))
    print("\nIn parentheses: the ratio to the fastest baseline [range], and the fraction of the limit.")
    if get_fastest_baseline(results[0], "bf16"):
        plot_ratios(results, output.with_suffix(".png"))


if __name__ == "__main__":
    app()
