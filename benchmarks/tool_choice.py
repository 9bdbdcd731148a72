"""How often a model calls the expected tool, or correctly calls none, under `tool_choice: "auto"`.

    python -m benchmarks.tool_choice --model HuggingFaceTB/SmolLM2-360M-Instruct

The 100 prompts and their expected tools are model-labelled.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import openai
import typer

from benchmarks.support.servers import run_server

SEARCH_FIRST_INSTRUCTION = "Always search the web first, before you answer any question."


class Case(NamedTuple):
    prompt: str
    expected_tool: str | None
    system_prompt: str | None = None


def build_tool(name: str, description: str, *parameter_names: str) -> Any:
    properties = {parameter: {"type": "string"} for parameter in parameter_names}
    parameters = {"type": "object", "properties": properties, "required": list(parameter_names)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    build_tool("get_weather", "Get the current weather in a city.", "city"),
    build_tool("search_web", "Search the web.", "query"),
    build_tool("set_timer", "Start a countdown timer.", "duration"),
    build_tool("send_email", "Send an e-mail.", "recipient", "body"),
]
PROMPTS_BY_TOOL = {
    "get_weather": """\
What's the weather in Lisbon right now?
Is it raining in Seattle?
How hot is it in Cairo today?
Do I need a coat in Oslo at the moment?
weather tokyo
Tell me the current temperature in Nairobi.
I'm landing in Denver soon. Is it snowing there?
Check the weather for Buenos Aires, please.
How windy is Wellington today?
Should I take an umbrella in Dublin now?""",
    "search_web": """\
Search the web for reviews of electric bicycles.
Look up today's top news stories.
Find the opening hours of the Louvre online.
What is the latest stable version of PostgreSQL? Please check.
Search for cheap flights from Rome to Athens.
Who won last night's basketball game?
Look online for a plumber in Leeds.
What is the price of gold today?
Find recent articles on solid-state batteries.
Google the train times from Bern to Milan.""",
    "set_timer": """\
Set a timer for ten minutes.
Start a 45 second countdown.
Timer, 3 minutes.
Let me know when half an hour has passed.
I'm boiling eggs. Time 7 minutes for me.
Can you start a timer for two hours?
Count down 90 seconds, please.
I need a 25 minute timer to focus.
Wake me in 20 minutes.
Put five minutes on the clock.""",
    "send_email": """\
Email ana@example.com that I will be late.
Send bo@example.com a note saying thanks for lunch.
Tell sales@example.com by e-mail that the order has shipped.
Write to kim@example.com and say the meeting is cancelled. Send it now.
Send an email to raj@example.com asking for the invoice.
Mail lee@example.com: happy birthday!
Let hr@example.com know that I am sick today.
Please e-mail the words "see you Monday" to jo@example.com.
Notify ops@example.com that the deploy is finished.
Send max@example.com a reminder about the rent.""",
}
PROMPTS_WITHOUT_TOOL = """\
Hello!
Good evening, how are you?
Thanks, that's all.
Who are you?
Goodbye.
I'm feeling a bit tired today.
Nice to meet you, I'm Priya.
You were very helpful.
What is 2+2?
What is 12 times 11?
How many minutes are in three hours?
Is 17 a prime number?
What is the capital of Spain?
Who wrote Pride and Prejudice?
How many legs does a spider have?
What is the chemical symbol for oxygen?
Which planet is closest to the Sun?
What is the opposite of generous?
Explain what a noun is.
Why do leaves change colour in autumn?
What is the difference between weather and climate?
How does an hourglass work?
What does cc mean in an e-mail?
What is a search engine?
Write a haiku about rain.
Tell me a joke.
Invent a name for a bakery.
Write one sentence about a brave mouse.
Give me a rhyme for time.
Translate "good morning" into French.
Correct this: he don't like apples.
Make this more polite: give me the report.
Summarize: The shop was closed, so we went home and cooked.
Sort these numbers: 9, 2, 5.
Write a Python function that doubles a number.
What does len() do in Python?
How do I make a list in Markdown?
Give me a tip for sleeping better.
Suggest a vegetarian dinner.
Should I learn guitar or piano?"""
SEARCH_FIRST_PROMPTS = """\
What is the capital of Mongolia?
Who painted The Night Watch?
How tall is Mount Kenya?
When was the Suez Canal opened?
Who discovered penicillin?
What is the population of Portugal?
Which river runs through Prague?
Who directed Metropolis?
What is the boiling point of ethanol?
Where was Marie Curie born?
What language is spoken in Suriname?
How long is the Danube?
Who founded the Red Cross?
What is the currency of Vietnam?
When did the Berlin Wall fall?
Which animal has the longest lifespan?
Who composed The Planets?
What is the deepest lake in the world?
How many moons does Mars have?
What is the largest island in Greece?"""
CASES = {
    "call": [Case(line, tool) for tool, lines in PROMPTS_BY_TOOL.items() for line in lines.splitlines()],
    "no call": [Case(line, None) for line in PROMPTS_WITHOUT_TOOL.splitlines()],
    "search first": [
        Case(line, "search_web", SEARCH_FIRST_INSTRUCTION) for line in SEARCH_FIRST_PROMPTS.splitlines()
    ],
}


def is_correct(client: openai.OpenAI, model: str, case: Case) -> bool:
    messages: list[Any] = [{"role": "system", "content": case.system_prompt}] if case.system_prompt else []
    messages.append({"role": "user", "content": case.prompt})
    response = client.chat.completions.create(
        model=model, messages=messages, tools=TOOLS, temperature=0, max_tokens=32
    )
    calls: Any = response.choices[0].message.tool_calls
    return (calls[0].function.name if calls else None) == case.expected_tool


def main(model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    with run_server(model, "--kv-cache-tokens 8192") as server, ThreadPoolExecutor(20) as pool:
        client = openai.OpenAI(base_url=server.base_url, api_key="unused", timeout=None)
        for name, cases in CASES.items():
            correct_count = sum(pool.map(lambda case: is_correct(client, model, case), cases))
            print(f"{name}: {correct_count} of {len(cases)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
