"""Online estimates of acceptance rates and of step costs. No cost is known in advance."""

import math
from bisect import bisect_right
from collections import deque
from itertools import accumulate
from statistics import median_low

_AVERAGE_WINDOW = 48  # In samples.
_DECAY_RATE = 0.01

_MIN_COST_SAMPLES, _MAX_COST_SAMPLES = 2, 5  # For each row count. A single sample may be an outlier.
_COST_TTL_STEPS = 512
_MAX_UNMEASURED_ROWS = 2
_SCALE_UPDATE_EXPONENT = 0.25


class MovingAverage:
    """The mean of the prior and the first samples, and later an exponential moving average."""

    def __init__(self, prior: float, prior_weight: int = 0) -> None:
        self.value = self._prior = prior
        self._weight = self._prior_weight = prior_weight

    def add_sample(self, sample: float) -> None:
        self._weight = min(self._weight + 1, _AVERAGE_WINDOW)
        self.value += (sample - self.value) / self._weight

    def decay_to_prior(self) -> None:
        """For an option that gets no samples while its estimate is bad. It is eventually tried again."""
        self.value += (self._prior - self.value) * _DECAY_RATE
        self._weight = max(self._weight - 1, self._prior_weight)


class StepCostCurve:
    """The duration of a decode step by its row count, from `min_rows` (no draft tokens) to `max_rows`.

    The curve is flat while a step is bound by memory bandwidth, and linear once it is bound by compute.
    Samples are stored relative to a common scale, which follows the context length and the machine's load.
    So row counts that were measured at different times stay comparable.
    """

    def __init__(self, min_rows: int, max_rows: int) -> None:
        self._min_rows, self._max_rows = min_rows, max_rows
        self._samples: dict[int, deque[float]] = {}
        self._expiry_steps: dict[int, int] = {}
        self._relative_costs: list[float] = []  # By row count.
        self._scale, self._step_index = 1.0, 0

    def estimate_seconds(self, row_count: int) -> float:
        """Infinite until `min_rows` is measured, and well above the largest measured row count."""
        is_known = row_count < len(self._relative_costs)
        return self._scale * self._relative_costs[row_count] if is_known else math.inf

    def add_sample(self, row_count: int, seconds: float) -> None:
        self._step_index += 1
        samples = self._samples.setdefault(row_count, deque(maxlen=_MAX_COST_SAMPLES))
        if len(samples) >= _MIN_COST_SAMPLES:
            ratio = seconds / (self._scale * median_low(samples))
            self._scale *= min(max(ratio, 0.5), 2) ** _SCALE_UPDATE_EXPONENT
        samples.append(seconds / self._scale)
        self._expiry_steps[row_count] = self._step_index + _COST_TTL_STEPS
        self._samples = {
            rows: values
            for rows, values in self._samples.items()
            if self._expiry_steps[rows] > self._step_index
        }
        self._relative_costs = self._compute_relative_costs()

    def _compute_relative_costs(self) -> list[float]:
        measured = sorted(rows for rows, values in self._samples.items() if len(values) >= _MIN_COST_SAMPLES)
        if self._min_rows not in measured:
            return []
        # More rows are never faster, so a larger row count's cost bounds those of the smaller ones.
        costs = list(accumulate((median_low(self._samples[rows]) for rows in reversed(measured)), min))[::-1]
        # An unmeasured row count is assumed to cost no more than the one below it, so that it gets measured.
        row_counts = range(min(measured[-1] + _MAX_UNMEASURED_ROWS, self._max_rows) + 1)
        return [costs[max(0, bisect_right(measured, rows) - 1)] for rows in row_counts]


class BatchEstimates:
    """The estimates for decode steps that have `base_rows` rows before draft tokens."""

    def __init__(self, base_rows: int, max_rows: int) -> None:
        self.base_rows = base_rows
        self.step_costs = StepCostCurve(base_rows, max_rows)
        self.draft_pass_seconds = MovingAverage(0)
        # A step's tokens and duration, relative to a step without draft tokens.
        self._relative_tokens, self._relative_duration = MovingAverage(1, 1), MovingAverage(1, 1)

    @property
    def base_seconds(self) -> float:
        return self.step_costs.estimate_seconds(self.base_rows)

    @property
    def speedup(self) -> float:
        return max(1, self._relative_tokens.value / self._relative_duration.value)

    def record_throughput(self, tokens_per_sequence: float, seconds: float) -> None:
        self._relative_tokens.add_sample(tokens_per_sequence)
        self._relative_duration.add_sample(seconds / self.base_seconds)
