from benchmarks.soak import build_oversized_requests, run_soak
from tests.support.server_process import sum_metric


def test_a_short_soak_completes_every_valid_request_and_frees_every_page(tiny_model):
    # The oversized requests that succeed take too long.
    rejected_requests = [request for request in build_oversized_requests() if request[2] != 200]
    report = run_soak(tiny_model, seconds=6, oversized_requests=rejected_requests, seed=1)
    assert report.failures == []
    assert report.outcomes.keys() == {"completed", "rejected", "disconnected", "oversized"}
    assert sum_metric(report.metrics, "preemptions_total") > 0
    assert sum_metric(report.metrics, "requests_total", 'outcome="error"') == 0
    assert sum_metric(report.metrics, "kv_pages_used") == 0
