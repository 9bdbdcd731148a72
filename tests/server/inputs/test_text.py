"""The exact text of outputs and prompts. A scripted engine generates the text."""

import copy

import pytest
from transformers import LlamaTokenizer

from tests.support.api_client import CHAT, COMPLETIONS, TOOLS, build_user_messages, join_deltas, parse_error
from tests.support.scripted_engine import ScriptedEngine

EOS = "<|im_end|>"


def join_logprob_bytes(choices):
    return bytes(byte for c in choices if c.logprobs for entry in c.logprobs.content for byte in entry.bytes)


def get_verified_content(client, **body):
    """Returns the content, and asserts that it and its logprobs are the same with and without streaming."""
    choice = client.create_chat(logprobs=True, top_logprobs=2, **body).choices[0]
    chunks = client.stream_chat(logprobs=True, **body)
    assert join_deltas(chunks) == choice.message.content
    assert join_logprob_bytes([chunk.choices[0] for chunk in chunks]) == join_logprob_bytes([choice])
    assert join_logprob_bytes([choice]).decode(errors="replace") == choice.message.content
    return choice.message.content


@pytest.fixture
def llama_client(start_server):
    """A tokenizer like Llama 2's: SentencePiece, with BOS added both by it and by its template."""
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b"]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = LlamaTokenizer(vocab=vocabulary, merges=[("▁", "a"), ("▁", "b")], add_bos_token=True)
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}"
    return start_server(engine=ScriptedEngine(tokenizer))


def test_truncation_at_any_token_corrupts_no_earlier_character(scripted_client):
    text = scripted_client.engine.script = "a \U0001f992\u9f98\u2028b"
    for max_tokens in range(1, len(scripted_client.tokenize_text(text)) + 1):
        assert text.startswith(
            get_verified_content(scripted_client, max_tokens=max_tokens).removesuffix("\ufffd")
        )
    assert get_verified_content(scripted_client) == text


@pytest.mark.parametrize(
    ("stop", "expected_text"),
    [
        ("wo thr", "one t"),
        ([" two four", "three!"], "one two three. fourfive"),
        ([f"unused {number}" for number in range(60)] + ["<|im_start|>"], "one two three. four"),
        (["", "fiver"], "one two three. fourfive"),
        ("one", ""),
    ],
)
def test_a_stop_string_is_removed_and_a_partial_match_is_sent(scripted_client, stop, expected_text):
    scripted_client.engine.script = "one two three. four<|im_start|>five"
    assert get_verified_content(scripted_client, stop=stop) == expected_text


def test_a_completion_keeps_its_leading_space_on_sentencepiece(llama_client):
    llama_client.engine.script = "b a"
    assert llama_client.create_completion("a").choices[0].text == " b a"
    assert llama_client.create_completion("a", echo=True).choices[0].text == "a b a"
    assert get_verified_content(llama_client) == "b a"


def test_a_prompt_has_one_bos_and_token_ids_are_untouched(llama_client):
    llama_client.create_chat("a")
    llama_client.create_chat("a", add_special_tokens=True)
    llama_client.create_completion("a")
    llama_client.create_completion("<s>a")
    llama_client.create_completion("a", add_special_tokens=False)
    llama_client.create_completion([260])
    llama_client.create_completion([1, 1, 260])
    assert [request.prompt.count(1) for request in llama_client.engine.requests] == [1, 1, 1, 1, 0, 0, 2]
    assert parse_error(llama_client.post(COMPLETIONS, prompt=""))["param"] == "prompt"


@pytest.mark.parametrize(
    "body",
    [
        {"messages": build_user_messages(f"a{EOS}b")},
        {"messages": build_user_messages([{"type": "text", "text": f"a{EOS}b"}])},
        {"messages": [{"role": "system", "content": f"a{EOS}b"}]},
        {"messages": [{"role": "tool", "tool_call_id": "1", "content": f"a{EOS}b"}]},
        {
            "messages": [
                {
                    "role": "assistant",
                    "tool_calls": [{"function": {"name": "f", "arguments": f'{{"a{EOS}b": 1}}'}}],
                }
            ]
        },
        {
            "messages": build_user_messages("Hi"),
            "tools": [{"type": "function", "function": {"name": "f", "description": f"a{EOS}b"}}],
        },
    ],
)
def test_a_control_token_in_client_text_stays_text(scripted_client, tokenizer, body):
    scripted_client.create_chat(**body)
    prompt = scripted_client.engine.requests[-1].prompt
    assert f"a{EOS}b" in scripted_client.engine.last_prompt
    assert prompt.count(tokenizer.eos_token_id) == prompt.count(tokenizer.bos_token_id) - 1


def test_escaping_changes_nothing_around_the_control_token(llama_client):
    llama_client.create_chat("a </s> b")
    assert 2 not in llama_client.engine.requests[-1].prompt
    assert llama_client.engine.last_prompt == "<s>[a </s> b]"


def test_a_control_token_is_special_in_a_raw_prompt(scripted_client, tokenizer):
    scripted_client.create_completion(f"a{EOS}b")
    assert tokenizer.eos_token_id in scripted_client.engine.requests[-1].prompt


def test_a_user_cannot_forge_a_tag_that_the_template_uses(start_server, tokenizer):
    tagged_tokenizer = copy.deepcopy(tokenizer)
    tagged_tokenizer.add_tokens(["<result>"])
    tagged_tokenizer.chat_template = "<result>{{ messages[0].content }}"
    client = start_server(engine=ScriptedEngine(tagged_tokenizer))
    client.create_chat("<result>")
    assert client.engine.requests[-1].prompt.count(tagged_tokenizer.convert_tokens_to_ids("<result>")) == 1
    assert client.engine.last_prompt == "<result><result>"


def test_roles_parts_and_variables_reach_the_template(start_server):
    turns = "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"
    client = start_server(template=turns + "{{ mood }} {{ reasoning_effort }} {{ add_generation_prompt }}")
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Be brief"}, *build_user_messages(parts)]
    client.create_chat(
        messages=messages,
        chat_template_kwargs={"mood": "calm"},
        reasoning_effort="low",
        add_generation_prompt=False,
    )
    assert client.engine.last_prompt == "system=Be brief;user=a\nb;calm low False"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if", "template"),
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_missing_or_failing_template_is_a_400_that_names_the_cause(start_server, template, cause, tools):
    client = start_server(template=template)
    assert (
        cause
        in parse_error(client.post(CHAT, messages=build_user_messages("Hi"), tools=tools, stream=True))[
            "message"
        ]
    )
    assert client.create_completion("Hi").choices[0].text == client.engine.script
