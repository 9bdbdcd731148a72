"""The Python libraries that applications are built on, unmodified."""

import json
from typing import Literal

import litellm
import openai
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI, OpenAI
from llama_index.core.llms import ChatMessage
from llama_index.llms.openai_like import OpenAILike
from pydantic import BaseModel

from tests.support.server_process import SMOLLM

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


class Capital(BaseModel):
    """Record a country's capital."""

    city: Literal["Paris", "Oslo"]


@pytest.fixture
def client_options(url):
    return {"base_url": f"{url}/v1", "api_key": "unused", "max_retries": 0}


def test_openai(client_options, model):
    sdk, options = openai.OpenAI(**client_options), {"model": model, "temperature": 0}
    with sdk.chat.completions.stream(messages=MESSAGES, **options) as stream:
        assert "Paris" in stream.get_final_completion().choices[0].message.content
    parsed = sdk.chat.completions.parse(messages=MESSAGES, response_format=Capital, **options)
    assert parsed.choices[0].message.parsed == Capital(city="Paris")
    with sdk.responses.stream(input=QUESTION, text_format=Capital, **options) as stream:
        assert stream.get_final_response().output_parsed == Capital(city="Paris")


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_chat(client_options, model, use_responses_api):
    chat = ChatOpenAI(
        model=model, temperature=0, max_tokens=48, use_responses_api=use_responses_api, **client_options
    )
    assert "Paris" in chat.invoke(QUESTION).text
    assert "Paris" in "".join(chunk.text for chunk in chat.stream(QUESTION))
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(Capital, method=method).invoke(QUESTION), Capital)
    call_message = chat.bind_tools([Capital], tool_choice="Capital").invoke(QUESTION)
    result = ToolMessage("Recorded.", tool_call_id=call_message.tool_calls[0]["id"])
    assert chat.invoke([HumanMessage(QUESTION), call_message, result]).text


def test_langchain_sends_twenty_prompts_in_one_request(client_options, model):
    llm = OpenAI(model=model, temperature=0, max_tokens=2, **client_options)
    outputs = llm.batch([f"{number} + 1 = " for number in range(19)] + ["The capital of France is"])
    assert len(outputs) == 20
    assert outputs[-1] == llm.invoke("The capital of France is")


def test_langchain_and_litellm_recognise_context_overflow(client_options):
    with pytest.raises(ContextOverflowError):
        ChatOpenAI(model=SMOLLM, **client_options).invoke("word " * 2000)
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(
            f"openai/{SMOLLM}", [{"role": "user", "content": "word " * 2000}], **client_options
        )


def test_llamaindex(url, model):
    options = {"model": model, "api_base": f"{url}/v1", "api_key": "unused", "temperature": 0}
    # LlamaIndex sends no max_tokens with a completion, so only a stop string ends it.
    assert (
        "Tuesday" in OpenAILike(**options).complete("Saturday, Sunday, Monday,", stop=["Thursday", "."]).text
    )
    chat = OpenAILike(is_chat_model=True, **options)
    assert "Paris" in list(chat.stream_chat([ChatMessage(QUESTION)]))[-1].message.content


def test_litellm(client_options, model):
    options = {"model": f"openai/{model}", "messages": MESSAGES, "temperature": 0, **client_options}
    assert "Paris" in litellm.completion(**options).choices[0].message.content
    assert "Paris" in "".join(
        c.choices[0].delta.content or "" for c in litellm.completion(stream=True, **options)
    )
    tools = [openai.pydantic_function_tool(Capital)]
    response = litellm.completion(tools=tools, tool_choice="required", parallel_tool_calls=False, **options)
    assert Capital(**json.loads(response.choices[0].message.tool_calls[0].function.arguments))
