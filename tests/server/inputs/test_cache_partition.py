"""One user can't confirm another user's text through a cache hit."""

import pytest

from sharpserve.engine.structured_output import schema_validation
from sharpserve.server.inputs import schema_expansions
from tests.support.api_client import (
    ACTIVATIONS,
    CHAT,
    COMPLETIONS,
    CONFIDENCE,
    RESPONSES,
    TOOLS,
    build_user_messages,
)


def test_another_users_prompt_gives_no_cache_hit(real_client):
    def get_cached_tokens(**fields):
        usage = real_client.create_completion(
            "The vault's code is 4 8 15 16 23 42. " * 2, max_tokens=1, **fields
        ).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [get_cached_tokens(user="a"), get_cached_tokens(user="b")] == [0, 0]
    assert get_cached_tokens(user="a") > 0


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, {"messages": build_user_messages("Hi")}),
        (COMPLETIONS, {"prompt": "Hi"}),
        (RESPONSES, {"input": "Hi"}),
        (CONFIDENCE, {"messages": [*build_user_messages("Hi"), {"role": "assistant", "content": "Hello"}]}),
        (ACTIVATIONS, {"messages": build_user_messages("Hi"), "token": 5}),
    ],
)
def test_the_partition_is_the_salt_or_else_the_safety_identifier_or_else_the_user(
    scripted_client, route, body
):
    def get_partition(**fields):
        scripted_client.post_json(route, **body, **fields)
        return scripted_client.engine.requests[-1].cache_salt

    distinct = [
        {},
        {"user": "a"},
        {"user": "b"},
        {"user": 0},
        {"safety_identifier": "a"},
        {"cache_salt": "a"},
    ]
    partitions = [get_partition(**fields) for fields in distinct]
    assert len(set(partitions)) == len(distinct)
    assert get_partition(user="a", safety_identifier="", cache_salt="") == partitions[1]
    assert get_partition(user="b", safety_identifier="a") == partitions[4]
    assert get_partition(user="b", safety_identifier="c", cache_salt="a") == partitions[5]


@pytest.mark.slow
def test_compiled_schemas_are_cached_per_user(scripted_client, monkeypatch):
    validations = []
    monkeypatch.setattr(
        schema_expansions,
        "open_validator",
        lambda: validations.append(1) or schema_validation.open_validator(),
    )
    for name in ("first", "second", "first"):
        scripted_client.create_chat(tools=TOOLS, tool_choice="required", user=name)
    first, second, repeated = (request.grammar.lark for request in scripted_client.engine.requests)
    assert len(validations) == 2
    assert first == repeated != second
