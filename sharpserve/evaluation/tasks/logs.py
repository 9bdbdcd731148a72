"""Reads logged conversations from JSON Lines. Each detector adds its own label fields to a row."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from sharpserve.engine.text.documents import Turn
from sharpserve.errors import EvaluationError
from sharpserve.evaluation.tasks.loading import read_json_rows


def _join_text_parts(content: Any) -> Any:
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return "\n".join(str(part["text"]) for part in content)
    return "" if content is None else content


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_join_text_parts)] = ""


class LogRow(BaseModel, coerce_numbers_to_str=True):
    messages: list[_Message] = Field(default_factory=list)
    response: str = ""

    @model_validator(mode="after")
    def extract_response(self) -> Self:
        if not self.response and self.messages and self.messages[-1].role == "assistant":
            self.response = self.messages.pop().content
        if not self.response.strip():
            raise ValueError("it needs a `response`, or `messages` that end with the assistant's text")
        return self

    @property
    def turns(self) -> list[Turn]:
        """The conversation before the response."""
        return [
            {"role": "system" if message.role == "developer" else message.role, "content": message.content}
            for message in self.messages
        ]


RowType = TypeVar("RowType", bound=LogRow)


def read_log_rows(path: Path, row_type: type[RowType]) -> Iterator[tuple[int, RowType]]:
    """Each row with its line number."""
    for line_number, row in read_json_rows(path):
        try:
            yield line_number, row_type.model_validate(row)
        except ValidationError as error:
            details = error.errors()[0]
            field = ".".join(map(str, details["loc"]))
            message = details["msg"].removeprefix("Value error, ")
            raise EvaluationError(f"{path}, line {line_number}: {field and f'{field}: '}{message}.") from None


def add_system_prompt(turns: list[Turn], text: str | None) -> list[Turn]:
    """A conversation's own system message stays."""
    if not text or any(turn["role"] == "system" for turn in turns):
        return turns
    return [{"role": "system", "content": text}, *turns]
