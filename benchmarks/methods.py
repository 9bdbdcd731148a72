"""Times the methods that `compare` omits on the single and batch workloads, against their roofline limits.

python -m benchmarks.methods HuggingFaceTB/SmolLM2-360M-Instruct
"""

from typing import Annotated, Any

import typer
from transformers import AutoConfig

from benchmarks.support.prompts import DEFAULT_TEXT, TextOption, create_natural_prompts
from benchmarks.support.roofline import Roofline
from benchmarks.support.servers import NO_SPECULATION, run_server
from benchmarks.support.workloads import WARM_UP, WORKLOADS, measure_throughput

CONTEXT = " Context:"  # Short, so that the contrast sequence is nearly as long as the prompt.
VARIANTS: dict[str, dict[str, Any]] = {
    **{name: {"method": name} for name in ("sled", "dola", "activation_dola", "iti")},
    "context": {"method": "context", "context": CONTEXT},
    "ndad, no global weight": {"method": "ndad", "global_weight": False},
    "ndad, no local weight": {"method": "ndad", "local_weight": False},
    "masked model alone": {"method": "ndad", "masked_only": True},
}


def main(
    model: str,
    variant: Annotated[list[str] | None, typer.Option(help="Default: all.")] = None,
    flags: Annotated[str, typer.Option(help="Flags for sharpserve serve.")] = "",
    text: TextOption = DEFAULT_TEXT,
) -> None:
    generate_text = create_natural_prompts(model, text)

    def generate_prompt(token_count: int) -> str:
        return generate_text(1) + CONTEXT + generate_text(token_count - 3)

    roofline, config = Roofline.measure(), AutoConfig.from_pretrained(model)
    print(f"{roofline}\n\n| Output tokens/s (fraction of the limit) | single | batch |\n| --- | --- | --- |")
    # The limit assumes one token per step.
    with run_server(model, f"{NO_SPECULATION} {flags}") as server:
        for name in variant or VARIANTS:
            decoding, cells = VARIANTS[name], []
            # Like `context`, the masked model alone runs two sequences, and projects the last layer of each.
            limit_variant = "context" if decoding.get("masked_only") else decoding["method"]
            for workload in (WARM_UP, WORKLOADS["single"], WORKLOADS["batch"]):
                requests = workload.build_requests(generate_prompt)
                rate = measure_throughput(server.base_url, requests, decoding=decoding)
                limit = roofline.compute_limit(config, workload, limit_variant)
                cells.append(f"{rate:.3g} ({rate / limit:.0%})")
            print(f"| {name} | {' | '.join(cells[1:])} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
