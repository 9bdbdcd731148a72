"""Profiles the engine's host time and GPU kernels, without HTTP. See docs/gpu.md."""

import logging
import random
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
import typer

from benchmarks.random_model import LLAMA_3_8B, save_random_model
from benchmarks.support.workloads import Workload
from sharpserve.engine.client.base import freeze_heap
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.offline import generate
from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.engine.startup import build_engine

METHOD = "activation"
WORKLOADS = [Workload(1, 128, 128), Workload(256, 128, 128), Workload(8, 2048, 1)]


def run_workload(engine: Engine, workload: Workload) -> tuple[float, float]:
    """Returns the total seconds, and the seconds that the host waits for the GPU."""
    method, vocabulary = engine.model.resolve_method(METHOD), range(engine.model.vocab_size)
    sampling = SamplingParams(temperature=0, max_tokens=workload.output_tokens, ignore_eos=True)
    prompts = [random.choices(vocabulary, k=workload.prompt_tokens) for _ in range(workload.client_count)]
    requests = [EngineRequest(prompt=prompt, method=method, sampling=sampling) for prompt in prompts]
    wait_seconds, synchronize = [], torch.cuda.Event.synchronize

    def synchronize_timed(event: torch.cuda.Event) -> None:
        start_time = time.perf_counter()
        synchronize(event)
        wait_seconds.append(time.perf_counter() - start_time)

    start_time = time.perf_counter()
    with patch.object(torch.cuda.Event, "synchronize", synchronize_timed):
        outputs = generate(engine, requests)
    if {output.finished.reason for output in outputs} != {"length"}:
        raise RuntimeError(f"A request of {workload} failed.")
    return time.perf_counter() - start_time, sum(wait_seconds)


def print_profile(engine: Engine, workload: Workload) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run_workload(engine, replace(workload, output_tokens=min(workload.output_tokens, 16)))
    seconds, wait_seconds = run_workload(engine, workload)
    print(
        f"\n{METHOD}, {workload.client_count} x ({workload.prompt_tokens} + {workload.output_tokens}): "
        f"{seconds:.3f} s, {workload.client_count * workload.output_tokens / seconds:.0f} output tokens/s, "
        f"host waiting {wait_seconds / seconds:.0%}"
    )
    durations, launch_counts = Counter[str](), Counter[str]()
    for event in profile.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            durations[event.name()[:90]] += event.duration_ns()
            launch_counts[event.name()[:90]] += 1
    print(f"  Kernels of the prefill and up to 16 steps: {durations.total() / 1e6:.1f} ms")
    for name, nanoseconds in durations.most_common(16):
        microseconds = nanoseconds / launch_counts[name] / 1e3
        print(f"  {nanoseconds / 1e6:8.2f} ms {launch_counts[name]:6} x {microseconds:8.1f} us  {name}")


def main(model_directory: Path) -> None:
    logging.basicConfig(level=logging.INFO)
    save_random_model(model_directory, LLAMA_3_8B)
    path = str(model_directory)
    engine = build_engine(EngineConfig(model=path, profile_dir=path, speculative_rows=0))
    freeze_heap()  # As the server does.
    for workload in WORKLOADS:
        print_profile(engine, workload)


if __name__ == "__main__":
    typer.run(main)
