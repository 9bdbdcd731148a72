"""Measures a model's head scores in a running engine, and stores them.

Each trial is an ordinary request, so it runs on the served weights, and shares steps and pages with others.
"""

import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from sharpserve.decoding.methods.plain import Plain
from sharpserve.decoding.ops.head_mask import get_head_scores
from sharpserve.engine.failures import log_failure
from sharpserve.engine.model.progress import report_progress
from sharpserve.engine.outputs import Event, Finished, FinishReason, OutputCallback
from sharpserve.engine.profiles import store
from sharpserve.engine.profiles.head_scores import (
    MAX_TRIAL_LENGTH,
    NeedleTrial,
    build_trials,
    compute_head_scores,
)
from sharpserve.engine.request import EngineRequest, SamplingParams
from sharpserve.engine.served_model import ServedModel
from sharpserve.errors import StartupError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class HeadScoreStore:
    """The head scores in a model's profile. A failure only costs another measurement."""

    directory: Path
    model_name: str
    fingerprint: str

    def load_scores(self) -> dict[str, Tensor]:
        """Empty unless another replica, or `calibrate`, has stored them since this engine started."""
        try:
            profile = store.find_profile(self.directory, self.fingerprint)
        except (OSError, StartupError):
            return {}
        return get_head_scores(profile.tensors) if profile else {}

    def save_scores(self, scores: dict[str, Tensor]) -> None:
        try:
            if path := store.add_tensors(self.directory, self.model_name, self.fingerprint, scores):
                logger.info("Saved the head scores in %s.", path)
        except (OSError, StartupError) as error:
            logger.warning("Can't save the head scores, so each start will measure them: %s", error)


class HeadScorer:
    def __init__(
        self,
        model: ServedModel,
        context_length: int,
        kv_cache_tokens: int,
        add_sequence: Callable[[EngineRequest, OutputCallback], None],
        score_store: HeadScoreStore | None,
    ) -> None:
        self._model, self._add_sequence, self._store = model, add_sequence, score_store
        self._max_length = min(context_length, kv_cache_tokens // 2)
        self._is_truncated = self._max_length < min(context_length, MAX_TRIAL_LENGTH)
        self._trials: list[NeedleTrial] = []  # Empty unless a measurement is in progress.
        self._num_started_trials = 0
        self.has_truncated_scores = False  # Such scores must not be stored.
        self._finish_reason: FinishReason | None = None  # Of the current trial.

    @property
    def is_measuring(self) -> bool:
        return bool(self._trials)

    def start_measurement(self) -> None:
        """Does nothing if the scores exist. It continues if its request is aborted, so a retry gains."""
        tensors = self._model.info.profile_tensors
        if self.is_measuring:
            return
        if self._store and not get_head_scores(tensors):
            tensors.update(self._store.load_scores())
        if not get_head_scores(tensors):
            self._trials = build_trials(self._model.info, self._model.tokenizer, self._max_length)
            self._num_started_trials = 0
            self._start_trial()

    def advance(self) -> None:
        """Called after each step. When a trial has finished, it starts the next one."""
        reason, self._finish_reason = self._finish_reason, None
        if reason == "error":
            self._trials = []  # The next request that needs the scores starts again.
        elif reason and self._num_started_trials < len(self._trials):
            self._start_trial()
        elif reason:
            self._complete_measurement()

    def _start_trial(self) -> None:
        trial = self._trials[self._num_started_trials]
        self._num_started_trials += 1
        report_progress(f"Scoring attention heads: prompt {self._num_started_trials} of {len(self._trials)}")
        request = EngineRequest(
            prompt=trial.tokens,
            method=Plain(),
            sampling=SamplingParams(max_tokens=0),
            logprob_start_len=trial.answer_start,  # Scored positions are never taken from the prefix cache.
            group_id=(group_id := uuid.uuid4().hex),
            cache_salt=group_id,
            attention_observer=trial,
        )
        try:
            self._add_sequence(request, self._record_output)
        except Exception as error:
            log_failure(error)
            self._finish_reason = "error"

    def _record_output(self, event: Event) -> None:
        if isinstance(event, Finished):
            self._finish_reason = event.reason

    def _complete_measurement(self) -> None:
        scores, self._trials = compute_head_scores(self._trials), []
        self._model.info.profile_tensors.update(scores)
        if self._is_truncated:
            self.has_truncated_scores = True
            logger.warning("The head scores aren't saved, since a small KV cache shortened their prompts.")
        elif self._store:
            self._store.save_scores(scores)
