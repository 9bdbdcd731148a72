"""A test client with the official SDK and raw HTTP, and builders of request bodies."""

import json
import socket
from functools import cached_property
from urllib.parse import urlsplit

import httpx
import openai
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from sharpserve.decoding import METHODS
from tests.support.server_process import read_metrics

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
CONFIDENCE, ACTIVATIONS = "/v1/confidence", "/v1/activations"
# `context` needs a prompt with context, and the others a calibrated profile.
GENERAL_METHODS = [name for name in METHODS if name not in ("context", "iti", "rerank", "grounded")]
WEATHER_FUNCTION = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Oslo"]}},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER_FUNCTION}]

SECRET = "swordfish"  # Text that must never reach a log.

_SSL_CONTEXT = httpx.create_ssl_context()  # Shared, since loading the certificates is slow.
_RESPONSE_EVENT = TypeAdapter(ResponseStreamEvent)


def build_user_messages(text):
    return [{"role": "user", "content": text}]


def build_schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}


def build_reference_chain(length):
    links = {f"a{index}": {"$ref": f"#/$defs/a{index + 1}"} for index in range(length)}
    return {"$defs": links | {f"a{length}": {}}, "$ref": "#/$defs/a0"}


def format_weather_call(city):
    return f'<tool_call>\n{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def join_deltas(chunks, field="content", index=0):
    deltas = (choice.delta for chunk in chunks for choice in chunk.choices if choice.index == index)
    return "".join(getattr(delta, field, None) or "" for delta in deltas)


def raise_secret_error(*_, **__):
    raise RuntimeError(SECRET)


def parse_error(response, status=400):
    assert response.status_code == status, response.text
    assert response.headers["x-request-id"]
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


class ApiClient:
    """The typed methods validate each response against the SDK's types."""

    def __init__(self, url, model, engine=None, server=None):
        self.url, self.model, self.engine, self.server = url, model, engine, server
        self.http = httpx.Client(base_url=url, timeout=120, verify=_SSL_CONTEXT)

    @cached_property
    def sdk(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def close(self):
        self.http.close()
        if "sdk" in vars(self):
            self.sdk.close()

    def post(self, route, **body):
        return self.http.post(route, json=body)

    def post_json(self, route, **body):
        response = self.post(route, **body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream_events(self, route, **body):
        response = self.post(route, stream=True, **body)
        assert response.headers["content-type"].startswith("text/event-stream"), response.text
        data = [
            line.removeprefix("data: ") for line in response.text.splitlines() if line.startswith("data: ")
        ]
        assert route == RESPONSES or data.pop() == "[DONE]"
        return [json.loads(item) for item in data]

    def create_chat(self, text="Hello", **body):
        return ChatCompletion.model_validate(
            self.post_json(CHAT, **{"messages": build_user_messages(text)} | body)
        )

    def stream_chat(self, text="Hello", **body):
        events = self.stream_events(CHAT, **{"messages": build_user_messages(text)} | body)
        return [ChatCompletionChunk.model_validate(event) for event in events]

    def create_completion(self, prompt, **body):
        return Completion.model_validate(self.post_json(COMPLETIONS, prompt=prompt, **body))

    def create_response(self, input="Hello", **body):
        return Response.model_validate(self.post_json(RESPONSES, input=input, **body))

    def stream_response(self, input="Hello", **body):
        return [
            _RESPONSE_EVENT.validate_python(event)
            for event in self.stream_events(RESPONSES, input=input, **body)
        ]

    def tokenize_text(self, text):
        return self.post_json("/tokenize", prompt=text)["tokens"]

    def read_metrics(self):
        return read_metrics(self.url)

    def send_without_reading(self, route, **body):
        """Returns the socket. Closing it disconnects the client."""
        payload = json.dumps(body).encode()
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", urlsplit(self.url).port))
        request_head = f"POST {route} HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n"
        request_head += "content-type: application/json\r\n"
        connection.sendall(f"{request_head}content-length: {len(payload)}\r\n\r\n".encode() + payload)
        return connection
