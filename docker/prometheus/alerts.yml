# Each rule ends in its threshold. Those for latency and confidence depend on your model and your users.
groups:
  - name: sharpserve
    rules:
      - alert: SharpserveDown
        expr: up{job="sharpserve"} < 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server can't be scraped. It is down, or Prometheus has the wrong API key.

      - alert: SharpserveUnavailable
        expr: sum by (instance) (rate(sharpserve_http_responses_total{status="503"}[2m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The server returns 503. It is still loading, has no replica, or its engine has failed.

      - alert: SharpserveRequestsFail
        expr: >-
          sum by (instance) (rate(sharpserve_requests_total{outcome="error"}[5m]))
          / sum by (instance) (rate(sharpserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail. The server's log has the cause."

      - alert: SharpserveQueueFull
        expr: sum by (instance) (rate(sharpserve_http_responses_total{status="429"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests are rejected because the queue is full. Add replicas.

      - alert: SharpserveSlowFirstToken
        expr: >-
          histogram_quantile(0.95,
            sum by (instance, le) (rate(sharpserve_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 waits over {{ $value | humanizeDuration }} for its first token.

      - alert: SharpserveKvPoolTooSmall
        expr: >-
          sum by (instance) (rate(sharpserve_preemptions_total[5m]))
          / sum by (instance) (rate(sharpserve_requests_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are preempted and recomputed. Raise --kv-cache-tokens, or lower --max-num-seqs.

      - alert: SharpserveManyAnswersWithheld
        expr: >-
          sum by (instance) (rate(sharpserve_withheld_answers_total[15m]))
          / sum by (instance) (rate(sharpserve_confidence_count[15m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of scored answers are uncalibrated or below their min_confidence."
