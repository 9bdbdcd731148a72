"""A chat template drops no message's text."""

import pytest

from tests.support.api_client import (
    CHAT,
    build_user_messages,
    parse_error,
)

TURN = "[{{ m.role }}]{{ m.content }}"

OTHER_TURNS = "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}"

CONVERSATION = [
    {"role": role, "content": text}
    for role, text in zip(
        ["system", "developer", "user", "assistant", "system", "user"], "ABCDEF", strict=True
    )
]


@pytest.mark.parametrize(
    ("template", "expected_prompt"),
    [
        (
            "{% for m in messages %}" + TURN + "{% endfor %}",
            "[system]A[system]B[user]C[assistant]D[system]E[user]F",
        ),
        ("{% set m = messages[0] %}" + TURN + OTHER_TURNS, "[system]A\n\nB\n\nE[user]C[assistant]D[user]F"),
        (OTHER_TURNS, "[user]A\n\nB\n\nE\n\nC[assistant]D[user]F"),
    ],
)
def test_no_system_or_developer_message_is_dropped(start_server, template, expected_prompt):
    client = start_server(template=template)
    client.create_chat(messages=CONVERSATION)
    assert client.engine.last_prompt == expected_prompt
    client.create_response(CONVERSATION[1:], instructions="A")
    assert client.engine.last_prompt == expected_prompt


def test_a_template_that_omits_a_message_in_every_layout_is_a_400(start_server):
    client = start_server(template="{{ messages[-1].content }}")
    messages = [*build_user_messages("A"), {"role": "assistant", "content": "B"}, *build_user_messages("C")]
    assert "omits the text" in parse_error(client.post(CHAT, messages=messages))["message"]
