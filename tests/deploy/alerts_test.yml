# For `promtool test rules`: every alert fires on an unhealthy server, and none on a healthy one.
rule_files: [../../docker/prometheus/alerts.yml]
tests:
  - interval: 30s
    input_series:
      - {series: 'up{job="sharpserve", instance="unhealthy"}', values: 0x80}
      - {series: 'sharpserve_http_responses_total{instance="unhealthy", status="503"}', values: 0+1x80}
      - {series: 'sharpserve_http_responses_total{instance="unhealthy", status="429"}', values: 0+1x80}
      - {series: 'sharpserve_requests_total{instance="unhealthy", outcome="stop"}', values: 0+98x80}
      - {series: 'sharpserve_requests_total{instance="unhealthy", outcome="error"}', values: 0+2x80}
      - {series: 'sharpserve_time_to_first_token_seconds_bucket{instance="unhealthy", le="10"}', values: 0+90x80}
      - {series: 'sharpserve_time_to_first_token_seconds_bucket{instance="unhealthy", le="25"}', values: 0+100x80}
      - {series: 'sharpserve_time_to_first_token_seconds_bucket{instance="unhealthy", le="+Inf"}', values: 0+100x80}
      - {series: 'sharpserve_preemptions_total{instance="unhealthy"}', values: 0+20x80}
      - {series: 'sharpserve_withheld_answers_total{instance="unhealthy"}', values: 0+60x80}
      - {series: 'sharpserve_confidence_count{instance="unhealthy"}', values: 0+100x80}

      - {series: 'up{job="sharpserve", instance="healthy"}', values: 1x80}
      - {series: 'sharpserve_http_responses_total{instance="healthy", status="503"}', values: 0+1x10 10x69}
      - {series: 'sharpserve_http_responses_total{instance="healthy", status="200"}', values: 0+1000x80}
      - {series: 'sharpserve_requests_total{instance="healthy", outcome="stop"}', values: 0+999x80}
      - {series: 'sharpserve_requests_total{instance="healthy", outcome="error"}', values: 0+1x80}
      - {series: 'sharpserve_time_to_first_token_seconds_bucket{instance="healthy", le="10"}', values: 0+99x80}
      - {series: 'sharpserve_time_to_first_token_seconds_bucket{instance="healthy", le="25"}', values: 0+100x80}
      - {series: 'sharpserve_time_to_first_token_seconds_bucket{instance="healthy", le="+Inf"}', values: 0+100x80}
      - {series: 'sharpserve_preemptions_total{instance="healthy"}', values: 0+20x80}
      - {series: 'sharpserve_withheld_answers_total{instance="healthy"}', values: 0+20x80}
      - {series: 'sharpserve_confidence_count{instance="healthy"}', values: 0+100x80}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{instance="unhealthy"}', value: 7}
