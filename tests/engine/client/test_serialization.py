"""Requests and outputs are unchanged by serialization."""

import pickle
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from sharpserve.engine.client import serialization
from sharpserve.engine.client.serialization import (
    OutputDeserializer,
    deserialize_request,
    serialize_outputs,
    serialize_request,
)
from sharpserve.engine.outputs import Finished, RequestStats, Token
from sharpserve.server.inputs.processor import InputProcessor
from sharpserve.server.schemas.chat import ChatRequest
from tests.support.api_client import TOOLS, build_user_messages, format_weather_call
from tests.support.scripted_engine import build_served_model
from tests.support.server_process import SMOLLM


@pytest.fixture(scope="module")
def models():
    """The sender's copy of the model, and the receiver's."""
    receiver_model = build_served_model(AutoTokenizer.from_pretrained(SMOLLM))
    return pickle.loads(pickle.dumps(receiver_model)), receiver_model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "output_text"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": [1, 2]}'),
        ({"tools": TOOLS, "tool_choice": "required"}, format_weather_call("Oslo")),
        ({"tools": TOOLS}, format_weather_call("Oslo")),  # A deferred grammar.
    ],
)
def test_a_grammar_is_rebuilt_and_masks_the_same_tokens(models, fields, output_text):
    sender_model, receiver_model = models
    body = ChatRequest(
        messages=build_user_messages("Hi"), decoding="activation", seed=1, stop=["end"], **fields
    )
    [sent] = InputProcessor(sender_model, "name").process_chat(body).requests
    payload = serialize_request(sent)
    received = deserialize_request(payload, receiver_model)
    assert len(payload) < 10_000  # It excludes the tokenizer.
    assert vars(replace(received, grammar=None)) == vars(replace(sent, grammar=None))

    logits = torch.zeros(2, sender_model.vocab_size)
    for token in sender_model.tokenizer.encode(output_text):
        for request, row in zip((sent, received), logits.zero_(), strict=True):
            request.grammar.apply_token_bitmask(row)
            request.grammar.advance(token)
        assert torch.equal(*logits)
    assert logits.isinf().any()


def test_timestamps_are_converted_to_the_local_clock_with_one_offset(monkeypatch):
    def build_token(timestamp):
        return Token(
            1, "a", None, False, timestamp, choice_index=2, previous_projection=(0.5,), attention={3: 0.25}
        )

    finished, deserializer = Finished("stop", RequestStats(completion_tokens=3)), OutputDeserializer()
    clock = iter([9002.0, 9010.0, 50.0, 99.0])  # Two readings by the sender, then the receiver's.
    monkeypatch.setattr(serialization, "time", SimpleNamespace(perf_counter=clock.__next__))
    batches = [[build_token(9000.0), build_token(9001.0)], [build_token(9005.0), finished]]
    payloads = list(map(serialize_outputs, batches))
    outputs = [output for payload in payloads for output in deserializer.deserialize_outputs(payload)]
    assert outputs == [build_token(48.0), build_token(49.0), build_token(53.0), finished]
