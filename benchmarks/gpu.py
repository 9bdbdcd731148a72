"""Times a server on one GPU over HTTP, on Llama-3.1-8B's shape with random weights. See docs/gpu.md."""

import multiprocessing
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import torch
import typer
from transformers import AutoConfig, PreTrainedConfig

from benchmarks.random_model import LLAMA_3_8B, save_random_model
from benchmarks.support.costs import count_prefill_flops, count_step_bytes
from benchmarks.support.prompts import create_random_prompts
from benchmarks.support.servers import NO_SPECULATION, run_server
from benchmarks.support.workloads import Body, ClientRequests, TimedResponse, Workload, run_clients
from sharpserve.decoding.registry import METHODS

CLIENT_PROCESSES = 6  # One process can't parse 25,000 chunks a second.
BATCH_SIZE = 256
LONG_PROMPT_TOKENS = 30_000
TOP_P_WITH_PENALTIES = {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.3, "repetition_penalty": 1.1}
VARIANTS: dict[str, Body] = {
    "plain": {"decoding": "plain"},
    "activation": {"decoding": "activation"},
    "ndad": {"decoding": "ndad"},
    "confidence": {"decoding": "plain", "confidence": True},
    "top-p": {"decoding": "plain", **TOP_P_WITH_PENALTIES},
}


def run_clients_at(base_url: str, requests: ClientRequests, start_time: float) -> list[TimedResponse]:
    """Runs in a client process. All processes of a machine share the `perf_counter` clock."""
    time.sleep(max(0, start_time - time.perf_counter()))
    return run_clients(base_url, requests)


class LoadGenerator:
    def __init__(self, pool: ProcessPoolExecutor, base_url: str, model: str) -> None:
        self._pool, self._base_url = pool, base_url
        self._generate_prompt = create_random_prompts(model)

    def run(
        self, request_count: int, prompt_length: int, max_tokens: int, fields: Body
    ) -> tuple[float, list[TimedResponse]]:
        """Sends new prompts concurrently. Returns the seconds until the last one ends, and the responses."""
        requests = Workload(request_count, prompt_length, max_tokens).build_requests(self._generate_prompt)
        for [body] in requests:
            body |= fields
            if fields["decoding"] == "context":
                body["decoding"] = {
                    "method": "context",
                    "context": body["prompt"][: len(body["prompt"]) // 2],
                }
        start_time = time.perf_counter() + 0.1
        futures = [
            self._pool.submit(run_clients_at, self._base_url, requests[index::CLIENT_PROCESSES], start_time)
            for index in range(min(CLIENT_PROCESSES, request_count))
        ]
        responses = [response for future in futures for response in future.result()]
        return max(response.end_time for response in responses) - start_time, responses


def measure_hardware() -> tuple[float, float]:
    """Bytes/s of a large copy, reads plus writes, and FLOP/s of a large bfloat16 matrix product."""
    from triton.testing import do_bench

    source = torch.randn(2**29, device="cuda")
    target, matrix = torch.empty_like(source), torch.randn(8192, 8192, device="cuda").bfloat16()
    copy_milliseconds = do_bench(lambda: target.copy_(source), return_mode="median")
    product_milliseconds = do_bench(lambda: matrix @ matrix.T, warmup=200, rep=500, return_mode="median")
    return 2e3 * source.nbytes / copy_milliseconds, 2e3 * 8192**3 / product_milliseconds


def report_throughput(load: LoadGenerator, request_count: int, names: list[str], repeats: int) -> None:
    """The variants are interleaved, after one warm-up run."""
    load.run(request_count, 128, 16, VARIANTS["activation"])
    durations = defaultdict(list)
    for name in names * repeats:
        durations[name].append(load.run(request_count, 128, 128, VARIANTS[name])[0])
    for name, values in durations.items():
        seconds, rates = statistics.median(values), [round(request_count * 128 / value) for value in values]
        overhead = (
            f", {seconds / statistics.median(durations['plain']) - 1:+.1%} over plain"
            if "plain" in durations
            else ""
        )
        print(
            f"{request_count} x {name}: {request_count * 128 / seconds:.1f} tokens/s{overhead}; runs: {rates}"
        )


def report_long_prompts(load: LoadGenerator, config: PreTrainedConfig, limits: tuple[float, float]) -> None:
    bandwidth, flop_rate = limits
    seconds = statistics.median(load.run(16, 2048, 1, VARIANTS["activation"])[0] for _ in range(3))
    fraction = 16 * count_prefill_flops(config, 2048) / seconds / flop_rate
    print(
        f"Prefill of 16 x 2,048 tokens: {16 * 2048 / seconds:.0f} tokens/s, {fraction:.1%} of the matmul rate"
    )

    _, [response] = load.run(1, LONG_PROMPT_TOKENS, 128, VARIANTS["activation"])
    rate = 1 / response.time_per_output_token
    fraction = rate * count_step_bytes(config, LONG_PROMPT_TOKENS + 64) / bandwidth
    print(
        f"Context of {LONG_PROMPT_TOKENS} tokens: first token in {response.time_to_first_token:.2f} s, "
        f"then {rate:.1f} tokens/s, {fraction:.1%} of the bandwidth limit"
    )


def report_every_method(load: LoadGenerator) -> None:
    """Any request that fails raises an error."""
    for method in METHODS:
        if method == "grounded":  # It needs a chat request.
            continue
        seconds, _ = load.run(BATCH_SIZE, 128, 16, {"decoding": method, "confidence": True})
        print(f"{BATCH_SIZE} x {method} with confidence, 16 tokens each: completed in {seconds:.1f} s")


def main(
    model_directory: Annotated[Path, typer.Argument(help="The random model is saved here if it is absent.")],
    repeats: Annotated[int, typer.Option(min=1)] = 3,
    all_variants: Annotated[bool, typer.Option(help="Otherwise only `activation` is timed.")] = True,
    flags: Annotated[str, typer.Option(help="More flags for the server.")] = "",
) -> None:
    if not torch.cuda.is_available():
        raise SystemExit("error: torch sees no GPU.")
    save_random_model(model_directory, LLAMA_3_8B)
    limits, model = measure_hardware(), str(model_directory)
    torch.cuda.empty_cache()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16 {flags}")
    print(f"Copy: {limits[0] / 1e12:.2f} TB/s. Matmul: {limits[1] / 1e12:.0f} TFLOP/s")

    # Random weights repeat themselves, which would favour speculative decoding.
    flags = f"--profile-dir {model} {NO_SPECULATION} {flags}"
    names = list(VARIANTS) if all_variants else ["activation"]
    with (
        ProcessPoolExecutor(CLIENT_PROCESSES, multiprocessing.get_context("fork")) as pool,
        run_server(model, flags) as server,
    ):
        print(f"Ready in {server.startup_seconds:.0f} s")
        load = LoadGenerator(pool, server.base_url, model)
        report_throughput(load, 1, names, repeats)
        report_throughput(load, BATCH_SIZE, [name for name in names if name != "ndad"], repeats)
        report_long_prompts(load, AutoConfig.from_pretrained(model), limits)
        if all_variants:
            report_every_method(load)


if __name__ == "__main__":
    typer.run(main)
