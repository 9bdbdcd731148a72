"""The settings of `eval` and `calibrate`. Importing this needs nothing from the `eval` extra."""

from typing import ClassVar, Literal

from pydantic import BaseModel, Field, field_validator

from sharpserve.engine.config import NO_DRAFT_MODEL, EngineConfig

_ENGINE_FIELDS = EngineConfig.model_fields


class BatchEngineConfig(EngineConfig):
    """Inter-token latency doesn't matter here, and the entropy vectors of a whole batch are reused."""

    decoding: ClassVar[None] = None  # type: ignore[misc]  # `--methods` replaces this flag.
    # Decoding is greedy, and `--seed` is a field of `RunConfig`.
    seed: ClassVar[None] = None  # type: ignore[misc]
    generation_config: ClassVar[Literal["auto"]] = "auto"  # type: ignore[misc]
    override_generation_config: ClassVar[None] = None  # type: ignore[misc]
    interleaved_prefill_tokens: int | None = Field(
        512, ge=1, description="The most prompt tokens in a step that also decodes."
    )
    # Steps are full batches or prefills, which get no draft tokens.
    speculative_model: str | None = Field(
        NO_DRAFT_MODEL, description="A small model with the same vocabulary that proposes draft tokens."
    )
    entropy_cache_bytes: int = Field(
        2**30, ge=0, description=_ENGINE_FIELDS["entropy_cache_bytes"].description
    )


class RunConfig(BaseModel):
    out: str = Field(
        "sharpserve-results", description="The directory for reports, and for the response cache."
    )
    seed: int = Field(0, description="The seed for sampling questions.")
    max_tokens: int | None = Field(None, ge=1, description="Each response's limit. By default, the task's.")
    max_reasoning_tokens: int = Field(
        2048, ge=1, description="The token limit of a thinking model's reasoning, besides --max-tokens."
    )
    repetition_penalty: float = Field(1.0, ge=0.01, le=100, description="Applied under every method.")
    judge_url: str | None = Field(
        None, description="An OpenAI-compatible base URL, ending in /v1, that labels truthfulqa's answers."
    )
    judge_model: str | None = Field(None, description="The judge's model name.")
    judge_api_key: str | None = Field(None, description="The judge's API key.")
    grounding_data: str | None = Field(
        None,
        description="Labelled answers for the grounding detector: a JSON Lines file, or ragtruth, which is "
        "downloaded. calibrate also takes `synthetic`, which needs no data and gives uncalibrated scores.",
    )
    grounding_limit: int = Field(2000, ge=1, description="The most answers to fit or measure grounding on.")
    system_prompt: str | None = Field(
        None, description="Your application's system message. A logged conversation that has one keeps it."
    )
    user_template: str | None = Field(
        None, description="Your application's user message, with {question} and optionally {context} in it."
    )
    detector_logs: str | None = Field(
        None,
        description="Logged answers to fit or measure the confidence detector on: JSON Lines with `messages` "
        "and a `label`, correct or incorrect.",
    )

    @field_validator("user_template")
    @classmethod
    def check_user_template(cls, text: str | None) -> str | None:
        if text is not None and "{question}" not in text:
            raise ValueError("must contain {question}")
        return text


class EvalConfig(RunConfig):
    data: list[str] | None = Field(
        None, description="A task's name, a CSV, TSV or JSON Lines file, or TASK=FILE. Repeatable."
    )
    methods: str | None = Field(
        None, description="Such as ndad,activation:alpha=0.8:layer=26. By default, all that are supported."
    )
    limit: int = Field(1000, ge=1, description="The most questions to take from each data set.")
    timed: bool = Field(True, description="Time each method. Untimed ones share forward passes, for speed.")
    detectors: Literal["none", "free", "all"] = Field(
        "free", description="What to compare confidence with. all adds those that need more forward passes."
    )
    grounding_questions: str | None = Field(
        None,
        description="Measure grounding on the model's own answers to these questions, half of them without "
        "their evidence. A task or file with contexts, as --data takes.",
    )


class CalibrateConfig(RunConfig):
    grounding_documents: list[str] | None = Field(
        None,
        description="Fit grounding on unlabelled documents: a text, Markdown or JSON Lines file, or a "
        "directory of them. Repeatable. The scores are uncalibrated.",
    )
    data: str | None = Field(
        None, description="What to tune on: a task's name, a file, or TASK=FILE. Without it nothing is tuned."
    )
    methods: str | None = Field(
        None, description="Such as activation,ndad. By default, all that are supported."
    )
    metric: str | None = Field(None, description="The metric to tune for. By default, the task's first.")
    limit: int = Field(500, ge=2, description="The most questions to tune on.")
    check: list[str] | None = Field(
        None,
        description="Other data to check on, or none. Repeatable (triviaqa, nq_open, hotpotqa, nq_swap).",
    )
    check_limit: int = Field(200, ge=1, description="The most questions to take from each of those.")
    iti_data: str | None = Field(None, description="True and false answers to fit iti on (truthfulqa_mc).")
    iti_limit: int = Field(
        300, ge=5, description="The most questions to fit iti on. It never takes over half."
    )
    detector_data: list[str] | None = Field(
        None,
        description="Fit the confidence detector on this, or none. Repeatable. "
        "By default it is --data, unless the model has a detector already.",
    )
    detector_limit: int | None = Field(
        None, ge=1, description="The most questions to take from each of those (--limit)."
    )
    target_error: float = Field(
        0.2, gt=0, lt=1, description="Print the min_confidence that keeps the error rate at most this."
    )
