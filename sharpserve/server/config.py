"""The settings of the HTTP server."""

import json
from typing import Literal

from pydantic import Field, field_validator

from sharpserve.cluster.config import ClusterConfig


class ServerConfig(ClusterConfig):
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on. 0 selects a free port.")
    served_model_name: str | None = Field(None, min_length=1, description="The model's name in the API.")
    api_key: str | None = Field(
        None,
        min_length=1,
        repr=False,
        description="The bearer token for all but /health and the playground's files.",
    )
    allowed_origins: str | None = Field(
        None, description="The web origins that may call the API (CORS), separated by commas, or *."
    )
    allowed_hosts: str | None = Field(
        None,
        description="Additional Host names that a server without a key accepts, separated by commas, or *.",
    )
    max_body_bytes: int = Field(8 * 2**20, ge=1, description="The largest request body.")
    max_queue_length: int = Field(1024, ge=1, description="How many choices may wait for the engine.")
    response_store_bytes: int = Field(
        64 * 2**20, ge=0, description="The size of the store behind previous_response_id."
    )
    drain_seconds: float = Field(25, ge=0, description="How long running requests get after SIGTERM.")
    engine_process: bool | None = Field(
        None, description="Run the engine in its own process. By default it does on a CUDA device."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="info logs a line for each request, and never a prompt or an output."
    )

    @field_validator("allowed_origins")
    @classmethod
    def _join_origins(cls, origins: str | None) -> str | None:
        """vLLM takes a JSON list."""
        if not origins or not origins.startswith("["):
            return origins
        try:
            return ",".join(json.loads(origins))
        except (TypeError, ValueError):
            raise ValueError("It must be origins separated by commas, or a JSON list of strings") from None
