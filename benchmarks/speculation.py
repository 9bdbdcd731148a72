"""Output tokens/s with a draft model, with n-gram drafts only and with no speculation, in one process.

The modes take turns on the same prompts and seeds, and their outputs are compared.
"""

import time
from collections import Counter
from dataclasses import replace
from typing import Annotated

import typer

from benchmarks.support.prompts import CHAT_PROMPTS, DEFAULT_TEXT, TextOption, create_natural_prompts
from benchmarks.support.workloads import WORKLOADS, Workload
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.core import Engine
from sharpserve.engine.outputs import Event, Finished, Token
from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.engine.speculation.speculator import Speculator
from sharpserve.engine.startup import build_engine


def run_requests(engine: Engine, requests: list[EngineRequest], totals: Counter[str]) -> list[list[int]]:
    """Returns each request's tokens, and adds its counts and the elapsed time to `totals`."""
    outputs: list[list[Event]] = [[] for _ in requests]
    start_time = time.perf_counter()
    for request, events in zip(requests, outputs, strict=True):
        engine.add_request(request, events.append)
    totals["steps"] += sum(1 for _ in engine.run_steps())
    totals["milliseconds"] += round(1000 * (time.perf_counter() - start_time))
    for stats in (event.stats for events in outputs for event in events if isinstance(event, Finished)):
        totals.update(
            tokens=stats.completion_tokens, drafted=stats.draft_tokens, accepted=stats.accepted_draft_tokens
        )
    return [[event.id for event in events if isinstance(event, Token)] for events in outputs]


def main(
    workloads: Annotated[
        list[str], typer.Argument(help="single, batch, rag, chat, or CLIENTS,PROMPT,OUTPUT.")
    ],
    model: str = EngineConfig().model,
    speculative_model: str | None = None,
    modes: str = "draft,ngram,off",
    text: TextOption = DEFAULT_TEXT,
    repeats: int = 2,
    seed: int = 0,
) -> None:
    engine = build_engine(EngineConfig(model=model, speculative_model=speculative_model))
    speculator, tokenizer = engine.speculator, engine.model.tokenizer
    if not (speculator and speculator.draft_model):
        raise typer.BadParameter(f"{model} has no usable draft model. Set --speculative-model.")
    ngram_speculator = Speculator(None, None, speculator.get_sampling_state)
    speculators = {"draft": speculator, "ngram": ngram_speculator, "off": None}
    generate_prompt, method = (
        create_natural_prompts(model, text, seed),
        engine.model.resolve_method("activation"),
    )

    def build_requests(name: str, request_seed: int) -> list[EngineRequest]:
        if name == "chat":
            messages = [{"role": "user", "content": CHAT_PROMPTS[request_seed % len(CHAT_PROMPTS)]}]
            texts = [str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))]
            sampling = SamplingParams(temperature=0.7, seed=request_seed, max_tokens=128)
        else:
            workload = WORKLOADS.get(name) or Workload(*map(int, name.split(",")))
            texts = [generate_prompt(workload.prompt_tokens) for _ in range(workload.client_count)]
            sampling = SamplingParams(temperature=0, max_tokens=workload.output_tokens, ignore_eos=True)
        return [
            EngineRequest(prompt=tokenizer.encode(text), method=method, sampling=sampling) for text in texts
        ]

    for name in workloads:
        totals = {mode: Counter[str]() for mode in modes.split(",")}
        for repeat in range(repeats):
            requests, outputs = build_requests(name, seed + repeat), []
            for mode in totals:
                engine.speculator = speculators[mode]
                salted_requests = [replace(request, cache_salt=f"{mode}{repeat}") for request in requests]
                outputs.append(run_requests(engine, salted_requests, totals[mode]))
            if outputs.count(outputs[0]) < len(outputs):
                print(f"{name}: the modes gave different outputs in repeat {repeat}.")
        for mode, counts in totals.items():
            rate = 1000 * counts["tokens"] / counts["milliseconds"]
            print(f"{name} {mode}: {rate:.2f} tokens/s, {dict(counts)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
