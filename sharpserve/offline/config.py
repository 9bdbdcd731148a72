"""The settings and the exception of the `batch` command. The command line imports them without torch."""

from pathlib import Path

from pydantic import BaseModel, Field


class BatchError(Exception):
    """The run can't continue. The message is one line that says what to do."""


class BatchConfig(BaseModel):
    input_file: Path = Field(description="The requests, one for each line, in OpenAI's Batch format.")
    output_file: Path = Field(description="Where results are appended. If it exists, the run resumes.")
    served_model_name: str | None = Field(
        None, min_length=1, description="The model's name in the requests and the results."
    )
