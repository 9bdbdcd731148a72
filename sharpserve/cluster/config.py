"""The settings for running engine replicas."""

import re
from typing import Any

from pydantic import BaseModel, Field, ValidationInfo, field_validator


class ClusterConfig(BaseModel):
    replicas: int | None = Field(None, ge=1, description="Run this many engines, under Ray Serve.")
    max_replicas: int | None = Field(None, description="Let Ray add engines under load, up to this many.")
    ray_address: str | None = Field(
        None, min_length=1, description="A Ray cluster's HOST:PORT, or auto. By default a private one starts."
    )
    replica_cpus: float | None = Field(
        None,
        ge=0.01,
        allow_inf_nan=False,
        description="Each engine's cores. By default an even share, or 1 beside a GPU.",
    )
    replica_gpus: int | None = Field(
        None, ge=0, description="Each engine's GPUs. By default 1 if the cluster has any."
    )

    @property
    def replica_limit(self) -> int:
        return self.max_replicas or self.replicas or 1

    @field_validator("max_replicas", "ray_address", "replica_cpus", "replica_gpus")
    @classmethod
    def _require_replicas(cls, value: Any, info: ValidationInfo) -> Any:
        if value is not None and not info.data.get("replicas"):
            raise ValueError("It needs --replicas")
        return value

    @field_validator("max_replicas")
    @classmethod
    def _validate_max_replicas(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value is not None and value < info.data["replicas"]:
            raise ValueError("It must be at least --replicas")
        return value

    @field_validator("ray_address")
    @classmethod
    def _validate_address(cls, address: str | None) -> str | None:
        if address and "://" in address:
            raise ValueError("Ray Client can't stream. Run this on a node of the cluster, and give HOST:PORT")
        if address and not re.fullmatch(r"auto|\S+:[0-9]{1,5}", address):
            raise ValueError("It must be HOST:PORT, or auto")
        return address

    @field_validator("replica_cpus")
    @classmethod
    def _validate_cpus(cls, cpus: float | None) -> float | None:
        if cpus and cpus > 1 and cpus % 1:
            raise ValueError("Above 1, it must be an integer")
        return cpus
