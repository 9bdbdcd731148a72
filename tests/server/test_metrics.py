"""The Prometheus metrics."""

from types import SimpleNamespace

import pytest

from sharpserve.engine.outputs import Finished, RequestStats
from sharpserve.server.metrics import Metrics
from tests.support.api_client import (
    GENERAL_METHODS,
)
from tests.support.server_process import is_idle, sum_metric, wait_until


@pytest.mark.parametrize("method", GENERAL_METHODS)
def test_metrics_count_a_request_under_its_method(real_client, method):
    wait_until(lambda: is_idle(real_client.url))
    before = real_client.read_metrics()
    real_client.create_completion(f"Counting {method}", decoding=method, max_tokens=5, ignore_eos=True)
    after = real_client.read_metrics()

    def get_increase(name, label=f'method="{method}"'):
        return sum_metric(after, name, label) - sum_metric(before, name, label)

    histogram_names = (
        "time_to_first_token",
        "request_duration",
        "queue_time",
        "prefill_time",
        "adjustment_time",
    )
    assert [get_increase(f"{name}_seconds_count") for name in histogram_names] == [1] * len(histogram_names)
    assert (get_increase("inter_token_latency_seconds_count"), get_increase("generated_tokens_total")) == (
        4,
        5,
    )
    assert get_increase("prompt_tokens_total") == len(real_client.tokenize_text(f"Counting {method}"))
    assert get_increase("requests_total", f'method="{method}",outcome="length"') == 1
    assert 0 <= get_increase("changed_tokens_total") <= 5 * (method != "plain")
    lookup_count = get_increase("entropy_cache_hits_total") + get_increase("entropy_cache_misses_total")
    assert lookup_count == get_increase("entropy_time_seconds_count") == method.startswith("activation")


def test_metrics_count_draft_tokens():
    metrics = Metrics(SimpleNamespace(state="loading"))
    finished = Finished("stop", RequestStats(draft_tokens=9, accepted_draft_tokens=4))
    metrics.get_method_metrics("plain").record_finish(finished, prompt_tokens=1, duration=1)
    counts = [
        metrics.registry.get_sample_value(f"sharpserve_{name}_total", {"method": "plain"})
        for name in ("draft_tokens", "accepted_draft_tokens")
    ]
    assert counts == [9, 4]
