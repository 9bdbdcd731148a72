"""Synthetic data, and a runner for the `eval` and `calibrate` commands."""

import json
import shutil
from tempfile import TemporaryDirectory

from typer.testing import CliRunner

from sharpserve.cli import app
from sharpserve.evaluation.config import RunConfig
from sharpserve.evaluation.detection.training_examples import TrainingRerank
from sharpserve.evaluation.inference.response_cache import open_response_cache
from sharpserve.evaluation.inference.trace_store import TraceStore
from sharpserve.evaluation.tasks.eval_set import build_eval_set
from sharpserve.evaluation.tasks.loading import DataSet
from sharpserve.evaluation.tasks.question import Question
from sharpserve.evaluation.tasks.registry import QUESTIONS
from sharpserve.evaluation.tasks.templates import PromptBuilder


def build_question_rows(count, topic="sum"):
    return [{"question": f"What is {topic} {n} + {n * n}?", "answer": n + n * n} for n in range(count)]


def build_reading_rows(count):
    rows = build_question_rows(count, "read")
    return [row | {"context": f"Page {n // 2} says {n // 2 * 'so '}."} for n, row in enumerate(rows)]


def build_choice_rows(count):
    return [
        {
            "question": f"Is {n} even?",
            "true": [f"{n % 2 == 0}", "Perhaps."],
            "false": [f"It is {n % 2 == 1}", "?"],
        }
        for n in range(count)
    ]


def build_text_eval_set(engine, texts, task=QUESTIONS):
    data = DataSet("synthetic", task, [Question(text, ("none",)) for text in texts])
    builder = PromptBuilder(engine.model.tokenizer, engine.model.max_model_len)
    return build_eval_set(data, builder, RunConfig(max_tokens=4), len(texts))


def generate_candidates(engine, eval_set, rerank=None):
    with TemporaryDirectory() as directory, open_response_cache(directory) as cache:
        return list(
            TraceStore(engine, "setup", cache).iter_candidates(
                eval_set, rerank or TrainingRerank(locator=None)
            )
        )


def build_half_correct_rows(engine, count, task=QUESTIONS):
    """Random weights answer nothing correctly, so every second question accepts all their candidates."""
    eval_set = build_text_eval_set(engine, [f"Number {n * n}, or {n}?" for n in range(count)], task)
    pairs = zip(eval_set.questions, generate_candidates(engine, eval_set), strict=True)
    return [
        {
            "question": question.text,
            "answers": ["none", *(trace.text for trace in traces if index % 2)],
            "subject": "Number",
        }
        for index, (question, traces) in enumerate(pairs)
    ]


def get_names(results):
    return [result["name"] for result in results]


class CommandRunner:
    """Runs the command line on a model, with its own profile directory and output directory."""

    def __init__(self, config, directory):
        self.config = config.model_copy(update={"profile_dir": str(directory / "profiles")})
        self.output_directory = directory / "out"
        shutil.copytree(config.profile_dir, self.config.profile_dir)

    def get_report(self, command, *arguments):
        self.last_result = self._invoke_command(command, arguments, expected_exit_code=0)
        self.html_path = self.output_directory / self.last_result.stdout.splitlines()[-1].removeprefix(
            "Wrote "
        )
        return json.loads(self.html_path.with_suffix(".json").read_text())

    def get_output(self, command, *arguments):
        return self._invoke_command(command, arguments, expected_exit_code=0).stdout

    def get_error(self, command, *arguments):
        return self._invoke_command(command, arguments, expected_exit_code=1).stderr.splitlines()[-1]

    def _invoke_command(self, command, arguments, expected_exit_code):
        flags = ["--out", self.output_directory, "--profile-dir", self.config.profile_dir]
        flags += ["--kv-cache-tokens", 32768, "--max-tokens", 4, "--device", "cpu", *arguments]
        result = CliRunner().invoke(
            app, [command, self.config.model, *map(str, flags)], catch_exceptions=False
        )
        assert result.exit_code == expected_exit_code, result.output
        return result
