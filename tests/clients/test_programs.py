"""Standalone client programs, unmodified."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server_process import SMOLLM, read_metrics, start_server_process, sum_metric
from tests.support.tiny_models import save_tiny_model

BIN = Path(sys.executable).parent
FACTS = [
    ("The capital of France is", ["Paris", "a cheese", "Oslo"]),
    ("Water freezes at", ["zero degrees Celsius", "noon", "the caf\u00e9"]),
    ("A week has", ["seven days", "three legs", "no end"]),
    ("The opposite of hot is", ["warm", "cold", "\U0001f992"]),
]


def run_command(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


def test_vercel_sends_a_previous_turn_as_an_item_reference(url, model):
    result = json.loads(run_command("node", "vercel.mjs", f"{url}/v1", model, cwd=Path(__file__).parent))
    assert "Paris" in result["texts"][0]
    assert "Rome" in result["texts"][1] or "Italy" in result["texts"][1]
    assert result["secondInput"][1]["type"] == "item_reference"
    assert {result["object"]["city"], result["call"]["city"]} <= {"Paris", "Oslo"}


def test_guidellm(url, model, tmp_path):
    run_command(
        BIN / "guidellm",
        "run",
        *("--backend", f"kind=openai_http,target={url},model={model}"),
        *("--tokenizer", f"kind=huggingface_auto,model={SMOLLM}"),
        *("--profile", "kind=concurrent,streams=2"),
        *("--constraint", "kind=max_requests,count=4"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=8"),
        *("--output", "kind=json,path=report.json"),
        cwd=tmp_path,
    )
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert requests["errored"] == []
    assert [request["output_tokens"] for request in requests["successful"]] == [8] * 4


def write_tasks(directory):
    """Three local tasks: multiple choice, perplexity and generation."""
    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in FACTS]
    (directory / "facts.jsonl").write_text("\n".join(rows))
    common_config = {
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(directory / "facts.jsonl")},
            "cache_dir": str(directory / "cache"),
        },
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "question",
    }
    tasks = {
        "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "rolling": {"output_type": "loglikelihood_rolling"},
        "generation": {"generation_kwargs": {"until": ["."], "max_gen_toks": 8, "do_sample": False}},
    }
    for name, task in tasks.items():
        (directory / f"{name}.yaml").write_text(json.dumps({"task": name} | common_config | task))
    return list(tasks)


def run_lm_eval(directory, backend, arguments):
    """Each task's raw responses: log-likelihoods with their greedy flags, and generated texts."""
    tasks = write_tasks(directory)
    run_command(
        BIN / "lm_eval",
        *("--model", backend, "--model_args", arguments, "--device", "cpu", "--batch_size", "4"),
        *(
            "--include_path",
            directory,
            "--tasks",
            ",".join(tasks),
            "--log_samples",
            "--output_path",
            directory,
        ),
        cwd=directory,
    )
    samples = {
        task: next(directory.rglob(f"samples_{task}_*.jsonl")).read_text().splitlines() for task in tasks
    }
    return {
        task: [response for line in lines for response in json.loads(line)["filtered_resps"]]
        for task, lines in samples.items()
    }


@pytest.fixture(scope="module")
def reference(server, tmp_path_factory):
    return run_lm_eval(tmp_path_factory.mktemp("hf"), "hf", f"pretrained={SMOLLM},dtype=float32")


def test_lm_eval_scores_equal_its_hf_backend_under_plain_only(url, model, reference, tmp_path):
    actual = run_lm_eval(
        tmp_path, "local-completions", f"model={model},base_url={url}/v1/completions,max_length=1024"
    )
    scores, expected = (
        [float(score) for score, _ in responses["choice"]] + list(map(float, responses["rolling"]))
        for responses in (actual, reference)
    )
    print(f"largest difference: {max(abs(a - b) for a, b in zip(scores, expected, strict=True)):.2g}")
    if model.endswith(":plain"):
        assert scores == pytest.approx(expected, abs=1e-3)
        assert [greedy for _, greedy in actual["choice"]] == [greedy for _, greedy in reference["choice"]]
        assert actual["generation"] == reference["generation"]
    else:
        assert scores != pytest.approx(expected, abs=1e-3)


def test_schemathesis_finds_no_server_error(server_python, tmp_path):
    # Most generated requests have no max_tokens, so the model is tiny and its context short.
    model_directory = save_tiny_model("llama", tmp_path / "model", use_real_tokenizer=True)
    with start_server_process(model_directory, "--max-model-len", "64", python=server_python) as server:
        options = [
            "--checks",
            "not_a_server_error",
            "--max-examples",
            "300",
            "--seed",
            "1",
            "--request-timeout",
            "120",
        ]
        print(run_command(BIN / "schemathesis", "run", f"{server.url}/openapi.json", *options, cwd=tmp_path))
        metrics = read_metrics(server.url)
        print({name: count for name, count in metrics.items() if "http_responses_total" in name})
        assert sum_metric(metrics, "generated_tokens_total") > 0
        assert " ERROR " not in server.log  # A stream fails behind a 200, where schemathesis doesn't look.
