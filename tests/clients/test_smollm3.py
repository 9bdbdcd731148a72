"""SmolLM3-3B on real weights: reasoning, and agents for which it decides when to call a tool."""

import asyncio

import agents
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.server_process import SMOLLM3

INSTRUCTIONS = "Call one tool at a time, then answer briefly."
# The second call needs the first one's result, and the answer needs the second one's.
QUESTION = "Find Ada's city, and then get the temperature in that city."
EXPECTED_CALLS = [("find_city", "Ada"), ("get_temperature", "Tromsø")]
# With parallel calls, the model sends both at once and guesses the second one's argument.
SETTINGS = {"temperature": 0, "max_tokens": 64, "tool_choice": "auto", "parallel_tool_calls": False}


@pytest.fixture
def client(smollm3_server):
    return openai.AsyncOpenAI(base_url=f"{smollm3_server.url}/v1", api_key="unused", max_retries=0)


def build_tools(calls):
    """Two functions that append their name and argument to `calls`."""

    def find_city(person: str) -> str:
        """Find the city where a person lives."""
        calls.append(("find_city", person))
        return "Tromsø"

    def get_temperature(city: str) -> str:
        """Get the temperature in a city."""
        calls.append(("get_temperature", city))
        return "17 degrees"

    return [find_city, get_temperature]


@pytest.mark.parametrize("effort", ["none", openai.omit], ids=["off", "default"])
def test_reasoning_is_separated_from_content(client, effort):
    messages = [{"role": "system", "content": "Be very brief."}, {"role": "user", "content": "2 + 3 = ?"}]
    response = asyncio.run(
        client.chat.completions.create(
            model=SMOLLM3, messages=messages, reasoning_effort=effort, temperature=0, max_tokens=256
        )
    )
    [choice] = response.choices
    assert choice.finish_reason == "stop"
    assert "5" in choice.message.content
    assert "think>" not in choice.message.content
    assert bool(getattr(choice.message, "reasoning_content", None)) == (effort != "none")


def test_the_openai_agents_sdk_finishes_a_two_tool_task(client):
    calls = []
    agent = agents.Agent(
        name="assistant",
        instructions=INSTRUCTIONS,
        model=agents.OpenAIResponsesModel(SMOLLM3, client),
        model_settings=agents.ModelSettings(reasoning={"effort": "none"}, **SETTINGS),
        tools=[agents.function_tool(tool) for tool in build_tools(calls)],
    )
    result = asyncio.run(agents.Runner.run(agent, QUESTION, max_turns=4))
    assert calls == EXPECTED_CALLS
    assert "17" in result.final_output


def test_pydantic_ai_finishes_a_two_tool_task(client):
    calls = []
    agent = pydantic_ai.Agent(
        OpenAIChatModel(SMOLLM3, provider=OpenAIProvider(openai_client=client)),
        instructions=INSTRUCTIONS,
        model_settings=SETTINGS | {"openai_reasoning_effort": "none"},
        tools=build_tools(calls),
    )
    result = asyncio.run(agent.run(QUESTION, usage_limits=pydantic_ai.UsageLimits(request_limit=4)))
    assert calls == EXPECTED_CALLS
    assert "17" in result.output
