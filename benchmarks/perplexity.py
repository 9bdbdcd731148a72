"""The perplexity of a text file with and without `--quantization int8`."""

import math
from pathlib import Path

import typer

from benchmarks.support.servers import DEFAULT_MODEL
from sharpserve.engine.config import EngineConfig
from sharpserve.engine.offline import compute_loglikelihood
from sharpserve.engine.startup import build_engine

WINDOW_TOKENS = 512


def compute_perplexity(config: EngineConfig, text: str, window_count: int) -> float:
    engine = build_engine(config)
    token_ids = engine.model.tokenizer.encode(text, verbose=False)[: window_count * WINDOW_TOKENS]
    pairs = [
        (token_ids[start : start + 1], token_ids[start + 1 : start + WINDOW_TOKENS])
        for start in range(0, len(token_ids) - 1, WINDOW_TOKENS)
    ]
    loglikelihood = sum(compute_loglikelihood(engine, engine.model.resolve_method("plain"), pairs))
    return math.exp(-loglikelihood / sum(len(continuation) for _, continuation in pairs))


def main(text: Path, model: str = DEFAULT_MODEL, windows: int = 12) -> None:
    content = text.read_text("utf-8")
    unquantized = compute_perplexity(EngineConfig(model=model), content, windows)
    quantized = compute_perplexity(EngineConfig(model=model, quantization="int8"), content, windows)
    print(f"Unquantized {unquantized:.3f}, int8 {quantized:.3f}: {quantized / unquantized - 1:+.2%}")


if __name__ == "__main__":
    typer.run(main)
