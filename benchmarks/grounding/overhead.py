"""The time that `"grounding": true` adds to a request, alone and among 16. It needs an idle machine.

python -m benchmarks.grounding.overhead HuggingFaceTB/SmolLM2-360M-Instruct --text squad.jsonl
"""

import statistics
from typing import Annotated

import typer

from benchmarks.support.prompts import DEFAULT_TEXT, TextOption, create_natural_prompts
from benchmarks.support.servers import run_server
from benchmarks.support.workloads import ClientRequests, build_messages, compute_duration, run_clients

# The number of pairs for each of `repeats`, by concurrent requests. Short runs are noisier, and cheap.
_PAIR_COUNTS = {1: 5, 16: 1}


def time_pair(base_url: str, requests: ClientRequests, *, is_grounding_first: bool) -> tuple[float, float]:
    """Seconds without and with `grounding`. Different salts keep the runs from sharing a prefill."""
    seconds = {}
    for grounding in (is_grounding_first, not is_grounding_first):
        fields = {"decoding": "plain", "grounding": grounding, "cache_salt": str(grounding)}
        seconds[grounding] = compute_duration(run_clients(base_url, requests, **fields))
    return seconds[False], seconds[True]


def main(
    model: str,
    repeats: Annotated[int, typer.Option(min=2, help="Pairs of batches, in alternating order.")] = 6,
    document_tokens: int = 192,
    output_tokens: int = 64,
    flags: Annotated[str, typer.Option(help="Flags for sharpserve serve.")] = "",
    text: TextOption = DEFAULT_TEXT,
) -> None:
    generate_document = create_natural_prompts(model, text, seed=0)

    def build_requests(client_count: int, token_count: int) -> ClientRequests:
        body = {"messages": build_messages("Summarize the document."), "max_tokens": output_tokens}
        return [[body | {"documents": [generate_document(token_count)]}] for _ in range(client_count)]

    print(
        "| Concurrent requests | Seconds without grounding | Added: median [quartiles] |\n| --- | --- | --- |"
    )
    with run_server(model, flags) as server:
        time_pair(server.base_url, build_requests(2, 16), is_grounding_first=False)  # The warm-up.
        for client_count, pair_count in _PAIR_COUNTS.items():
            pairs = [
                time_pair(
                    server.base_url,
                    build_requests(client_count, document_tokens),
                    is_grounding_first=index % 2 == 1,
                )
                for index in range(repeats * pair_count)
            ]
            fractions = [seconds / baseline - 1 for baseline, seconds in pairs]
            low, median, high = statistics.quantiles(fractions, method="inclusive")
            added = f"{median:+.1%} [{low:+.1%}, {high:+.1%}]"
            baseline = statistics.median(baseline for baseline, _ in pairs)
            print(f"| {client_count} | {baseline:.2f} | {added} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
