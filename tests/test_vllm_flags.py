"""A `vllm serve` command line takes effect, or fails with one line that names the replacement."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from sharpserve import LLM, cli
from sharpserve.engine.config import EngineConfig
from sharpserve.errors import StartupError
from sharpserve.offline import llm
from sharpserve.server import launch
from sharpserve.server.config import ServerConfig
from sharpserve.vllm_flags import FLAG_ALIASES, VLLM_FLAGS


def invoke_serve(arguments):
    """Returns the result, and the configs that the server would start with."""
    configs = []
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(launch, "launch_server", lambda *values: configs.extend(values))
        return CliRunner().invoke(cli.app, ["serve", *arguments]), configs


def test_a_typical_command_line_is_accepted():
    result, configs = invoke_serve(
        shlex.split("""--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser=qwen3 org/name
        --enable_prefix_caching -tp 1 --tensor_parallel_size=1 --enforce-eager --dtype half --seed -3
        --max_model_len 32K --download-dir /models --served-model-name my_model --uvicorn-log-level warning
        --no-async-scheduling --generation-config vllm --override-generation-config '{"top_k": 5}'
        --hf_overrides '{"rope_theta": 1e6}' --allowed-origins '["http://a", "http://b"]' --api-key=--a_b
        --limit-mm-per-prompt '{"image": 0}' --disable-log-requests --kv-cache-dtype auto""")
    )
    assert result.exit_code == 0, result.output
    assert configs == [
        ServerConfig(
            served_model_name="my_model",
            log_level="warning",
            allowed_origins="http://a,http://b",
            api_key="--a_b",
        ),
        EngineConfig(
            model="org/name",
            enforce_eager=True,
            dtype="float16",
            seed=-3,
            max_model_len=32768,
            download_dir="/models",
            overlap_scheduling=False,
            generation_config="vllm",
            override_generation_config={"top_k": 5},
            hf_overrides={"rope_theta": 1e6},
        ),
    ]


@settings(max_examples=10, derandomize=True, deadline=None)
@given(
    st.permutations(
        [("--model", "a_b"), ("--max-num-seqs", "3"), ("--block-size", "32"), ("--revision", "x=y")]
    ),
    st.lists(st.tuples(st.sampled_from("-_"), st.booleans()), min_size=4, max_size=4),
)
def test_the_order_and_spelling_of_flags_do_not_matter(flags, spellings):
    arguments = []
    for (flag, value), (word_separator, uses_equals) in zip(flags, spellings, strict=True):
        spelling = "--" + flag[2:].replace("-", word_separator)
        arguments += [f"{spelling}={value}"] if uses_equals else [spelling, value]
    assert invoke_serve(arguments)[1][1] == EngineConfig(model="a_b", max_num_seqs=3, revision="x=y")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-tp 2", "--tensor-parallel-size must be 1. Omit it: --device auto"),
        ("--data_parallel_size=2", "Use --replicas"),
        ("--no-enable-prefix-caching", "isn't supported. To prevent reuse, send a unique cache_salt"),
        ("--reasoning-parser seed_oss", "must be deepseek_r1 or "),
        ("--enable-lora --lora-modules a=b c=d", "Give one adapter as the model"),
        ("--tool-call-parser --port 1", "--tool-call-parser needs a value"),
        ("-q gguf", "--quantization: It must be int8, or the checkpoint's format: awq"),
        ("--max-model-length 9", "Did you mean --max-model-len?"),
        ("--enable-sleep-mode", "Omit it, or see --help"),
        ("--max-model-len 1", "greater than or equal to 2"),
        ("org/name --api-key first second", "one value for each flag"),
        ("--hf-overrides.rope_theta 1", "Give --hf-overrides a JSON object"),
        ("--hf-overrides {a:1}", "--hf-overrides: It must be a JSON object"),
        ("--hf-overrides [1]", "--hf-overrides: Input should be a valid dictionary"),
        ("--chat-template absent.jinja", "--chat-template: Can't read absent.jinja"),
        ("--generation-config absent", "--generation-config: Can't read absent/generation_config.json"),
        ("--allowed-origins [1]", "a JSON list of strings"),
    ],
)
def test_an_unsupported_flag_is_a_one_line_error(arguments, message):
    result, configs = invoke_serve(arguments.split())
    assert (result.exit_code, configs) == (1, [])
    [line] = result.output.splitlines()
    assert message in line


@pytest.mark.parametrize(("text", "expected"), [("32k", 32000), ("1.5K", 1536), ("7", 7), ("-1", None)])
def test_max_model_len_takes_a_suffix(text, expected):
    assert invoke_serve(["--max-model-len", text])[1][1].max_model_len == expected


def test_the_config_holds_the_content_of_files_so_that_replicas_do_not_need_them(tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    (tmp_path / "generation_config.json").write_text('{"top_k": 3}')
    config = EngineConfig(chat_template=str(tmp_path / "chat.jinja"), generation_config=str(tmp_path))
    assert (config.chat_template, config.generation_config) == ("{{ messages }}", {"top_k": 3})
    assert EngineConfig(**json.loads(config.model_dump_json())) == config


def test_llm_takes_the_same_flags_as_keywords(monkeypatch):
    configs = []
    monkeypatch.setattr(llm.OfflineRunner, "__init__", lambda self, config: configs.append(config))
    monkeypatch.setattr(llm.OfflineRunner, "close", lambda self: None)
    keywords = {"tensor_parallel_size": 1, "enable_prefix_caching": True, "tokenizer": None}
    LLM("org/name", dtype=torch.float16, seed=1, **keywords).close()
    assert configs == [EngineConfig(model="org/name", dtype="float16", seed=1)]
    with pytest.raises(StartupError, match="tensor_parallel_size must be 1"):
        LLM("org/name", tensor_parallel_size=2)


def test_each_flag_is_documented_and_defined_once():
    text = (Path(__file__).parents[1] / "docs/operations.md").read_text()
    flags = [f"--{name.replace('_', '-')}" for name in (*VLLM_FLAGS, *EngineConfig.model_fields)]
    undocumented = {flag for flag in (*flags, *FLAG_ALIASES) if f"`{flag}" not in text}
    assert undocumented == {"--kernels"}  # It is documented as --no-kernels.
    assert VLLM_FLAGS.keys().isdisjoint(EngineConfig.model_fields | ServerConfig.model_fields)
