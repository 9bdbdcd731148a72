"""`LLM`, on a scripted engine and on a tiny model."""

import dataclasses
import gc
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import closing
from unittest import mock

import pytest

from sharpserve import LLM
from sharpserve.decoding import Method, register_method, registry
from sharpserve.engine.outputs import Finished, RequestStats, Token
from sharpserve.engine.startup import build_engine
from sharpserve.errors import InvalidRequestError, StartupError
from sharpserve.offline import runner
from sharpserve.offline.llm import GenerationError
from tests.support.api_client import (
    CHAT,
    COMPLETIONS,
    CONFIDENCE,
    TOOLS,
    ApiClient,
    build_user_messages,
    format_weather_call,
)
from tests.support.scripted_engine import serve_in_thread

QUESTION = build_user_messages("Who wrote Emma?")
ANSWERED = [*QUESTION, {"role": "assistant", "content": "Jane Austen"}]
TINY_FLAGS = {"dtype": "float32", "kernels": False, "kv_cache_tokens": 4096, "decoding": "plain"}


@pytest.fixture
def llm(scripted_engine):
    return LLM("scripted", max_num_seqs=2)


@pytest.fixture(scope="module")
def tiny_flags(tmp_path_factory):
    return TINY_FLAGS | {"profile_dir": tmp_path_factory.mktemp("profiles")}


@pytest.fixture(scope="module")
def tiny_llm(tiny_model, tiny_flags):
    with LLM(tiny_model, **tiny_flags, max_num_seqs=4) as llm:
        yield llm


def normalize_response(value):
    """Removes generated ids, timestamps and nulls."""
    if isinstance(value, dict):
        return {
            key: normalize_response(item)
            for key, item in value.items()
            if item is not None and key != "created" and not (key == "id" and isinstance(item, str))
        }
    return [normalize_response(item) for item in value] if isinstance(value, list) else value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "route", "body"),
    [
        ("chat", CHAT, {"messages": QUESTION, "n": 2, "tools": TOOLS, "logprobs": True, "top_logprobs": 2}),
        ("chat", CHAT, {"messages": QUESTION, "confidence": True, "stop": "ook"}),
        ("chat", CHAT, {"messages": QUESTION, "min_confidence": 0.9}),
        ("complete", COMPLETIONS, {"prompt": "a b", "echo": True, "logprobs": 1, "confidence": True}),
        ("complete", COMPLETIONS, {"prompt": [5, 6], "min_confidence": 0.9, "decoding": "dola"}),
        ("score", CONFIDENCE, {"messages": ANSWERED}),
    ],
)
def test_a_result_equals_the_http_response(llm, scripted_engine, method, route, body):
    scripted_engine.script = f"<think>Hm.</think>Looking.\n{format_weather_call('Oslo')}"
    (_, item), *fields = body.items()
    [result] = getattr(llm, method)([item], **dict(fields))
    with serve_in_thread(scripted_engine) as (_, url), closing(ApiClient(url, "scripted")) as client:
        expected = client.post_json(route, **body)
    assert normalize_response(dataclasses.asdict(result)) == normalize_response(expected)


def test_an_input_overrides_the_keywords_and_a_returned_message_is_a_valid_input(llm, scripted_engine):
    short, full = llm.chat([{"messages": QUESTION, "max_tokens": 1}, tuple(QUESTION)], max_tokens=9)
    assert (short.choices[0].message.content, full.choices[0].message.content) == ("Hello", "Hello there.")
    [scored] = llm.score([[*QUESTION, full.choices[0].message]])
    assert "".join(entry.token for entry in scored.tokens) == "Hello there."
    assert llm.complete([]) == []


async def test_it_runs_inside_an_event_loop(llm):
    assert llm.complete(["a"])[0].choices[0].text == "Hello there."


@pytest.mark.parametrize(
    ("inputs", "fields", "error_type", "message"),
    [
        ([QUESTION], {"temprature": 0}, TypeError, "'temprature'. Did you mean 'temperature'"),
        ([QUESTION], {"messages": QUESTION}, TypeError, "unexpected keyword 'messages'"),
        ([QUESTION, {"messages": QUESTION, "sed": 1}], {}, TypeError, r"conversations\[1\].*'seed'"),
        ("Hello", {}, TypeError, "must be a list of inputs"),
        (QUESTION, {}, InvalidRequestError, "Wrap a single input in a list"),
        ([QUESTION], {"stream": True}, InvalidRequestError, "stream: "),
        ([QUESTION], {"functions": [{}]}, InvalidRequestError, "Use tools"),
        ([QUESTION, [{"role": "x"}]], {}, InvalidRequestError, r"conversations\[1\]: messages\[0\].role"),
        ([QUESTION, build_user_messages("\ud800")], {}, InvalidRequestError, r"conversations\[1\]: "),
        ([QUESTION, [object()]], {}, InvalidRequestError, r"conversations\[1\]: "),
        ([QUESTION] * 20 + [build_user_messages("a " * 3000)], {}, InvalidRequestError, r"\[20\].*context"),
    ],
)
def test_invalid_arguments_raise_before_any_request_runs(
    llm, scripted_engine, inputs, fields, error_type, message
):
    with pytest.raises(error_type, match=message):
        llm.chat(inputs, **fields)
    assert not scripted_engine.requests


def test_invalid_engine_flags_are_named():
    with pytest.raises(TypeError, match="Did you mean 'max_model_len'"):
        LLM("unused", max_model_length=8)
    with pytest.raises(StartupError, match="dtype: Input should be 'auto'"):
        LLM("unused", dtype="int4")


def test_a_failed_input_does_not_lose_the_other_results(llm, scripted_engine, monkeypatch):
    add_request = scripted_engine.add_request

    def add_or_fail(request, on_output):
        if request.prompt == [7]:
            on_output(Finished("error", RequestStats(), "Out of memory."))
        else:
            add_request(request, on_output)

    monkeypatch.setattr(scripted_engine, "add_request", add_or_fail)
    with pytest.raises(GenerationError, match=r"1 of 3 inputs failed. prompts\[1\]: Out of memory") as caught:
        llm.complete([[6], [7], [8]], n=2)
    assert [result and len(result.choices) for result in caught.value.results] == [2, None, 2]


def test_more_inputs_than_the_server_queue_holds_are_not_all_kept_in_memory(
    llm, scripted_engine, monkeypatch
):
    live_requests, live_counts = weakref.WeakSet(), []

    def finish_request(request, on_output):
        live_requests.add(request)
        live_counts.append(len(live_requests))
        on_output(Finished("length", RequestStats()))

    monkeypatch.setattr(scripted_engine, "add_request", finish_request)
    assert len(llm.complete([5] for _ in range(1100))) == 1100
    assert max(live_counts) < 10


@pytest.mark.parametrize(("delay", "progress"), [(3600, True), (0, False), (0, True)])
def test_the_progress_bar_appears_only_after_its_delay(llm, monkeypatch, capsys, delay, progress):
    monkeypatch.setattr(runner, "_PROGRESS_DELAY_SECONDS", delay)
    llm.complete(["a", "b"], progress=progress)
    output = capsys.readouterr()
    assert not output.out
    assert "2/2" in output.err if progress and not delay else not output.err


@pytest.mark.slow
def test_results_are_in_input_order_and_requests_in_flight_are_bounded(tiny_llm, monkeypatch):
    engine, in_flight_counts = tiny_llm._runner._engine, []
    add_request = engine.add_request

    def count_and_add(request, on_output):
        in_flight_counts.append(count_unfinished(engine))
        add_request(request, on_output)

    monkeypatch.setattr(engine, "add_request", count_and_add)
    inputs = [{"prompt": [100 + index] * 3, "max_tokens": 1 + index * 5 % 7} for index in range(30)]
    options = {"temperature": 0, "ignore_eos": True}
    batched = tiny_llm.complete(inputs, **options)
    assert 1 < max(in_flight_counts) <= 8
    assert [result.usage.completion_tokens for result in batched] == [item["max_tokens"] for item in inputs]
    for index in (0, 13, 29):
        assert tiny_llm.complete([inputs[index]], **options)[0].choices == batched[index].choices


def count_unfinished(engine):
    stats = engine.get_stats()
    return sum(stats.running.values()) + sum(stats.waiting.values())


@pytest.mark.slow
def test_sigint_aborts_the_call_and_leaves_the_engine_usable(tiny_llm, monkeypatch):
    [expected] = tiny_llm.chat([QUESTION], temperature=0, max_tokens=4)
    engine, is_first_token = tiny_llm._runner._engine, iter([True])
    add_request = engine.add_request

    def add_and_interrupt(request, on_output):
        def interrupt_once(event):
            if isinstance(event, Token) and next(is_first_token, False):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            on_output(event)

        add_request(request, interrupt_once)

    monkeypatch.setattr(engine, "add_request", add_and_interrupt)
    # A shell ignores SIGINT in a background job.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tiny_llm.chat([QUESTION] * 50, ignore_eos=True)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert tiny_llm.chat([QUESTION], temperature=0, max_tokens=4)[0].choices == expected.choices
    assert count_unfinished(engine) == 0


@pytest.mark.slow
def test_a_registered_method_is_used(tiny_llm):
    class ForceToken(Method):
        method: str = "force_token"
        token_id: int = 100

        def process_logits(self, context):
            logits = context.logits.clone()
            logits[:, self.token_id] = 1e4
            return logits

    with mock.patch.dict(registry.METHODS):
        register_method(ForceToken)
        decoding = {"method": "force_token", "token_id": 6429}
        [result] = tiny_llm.complete(["a"], decoding=decoding, temperature=0, max_tokens=2)
    assert result.choices[0].text == tiny_llm._runner._engine.model.tokenizer.decode([6429] * 2)


@pytest.mark.slow
def test_close_and_deletion_each_release_the_model(tiny_model, tiny_flags, monkeypatch):
    references = []

    def build_and_record(config):
        engine = build_engine(config)
        references.append(weakref.ref(engine.loaded_model))
        return engine

    monkeypatch.setattr(runner, "build_engine", build_and_record)
    closed, deleted = (LLM(tiny_model, **tiny_flags) for _ in range(2))
    assert closed.complete(["a"], max_tokens=1)
    assert gc.get_freeze_count() == 0
    closed.close()
    closed.close()
    assert [reference() is None for reference in references] == [True, False]
    with pytest.raises(RuntimeError, match="closed"):
        closed.complete(["a"])
    del deleted
    assert references[1]() is None


@pytest.mark.slow
def test_the_import_is_lazy_and_needs_no_http_library():
    code = (
        "import sys, sharpserve; assert 'torch' not in sys.modules; from sharpserve import LLM; "
        "assert not {'fastapi', 'starlette', 'openai', 'uvicorn'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
