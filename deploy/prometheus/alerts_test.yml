# promtool test rules deploy/prometheus/alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: A healthy server, whose queue comes and goes, raises nothing
    interval: 30s
    input_series:
      - {series: 'up{job="cypris"}', values: 1x9 0 1x49}
      - {series: cypris:engine_ready, values: 0x4 1x55}
      - {series: cypris:engine_stalled, values: 0x60}
      - {series: cypris:worker_restarts_total, values: 3x60}
      - {series: cypris:requests_not_finite_total, values: 3x60}
      - {series: cypris:num_preemptions_total, values: 0+1x60}
      - {series: cypris:num_requests_waiting, values: 9x14 0 9x14 0 9x14 0 9x12}
      - {series: 'cypris:request_success_total{finished_reason="stop"}', values: 0+99x60}
      - {series: 'cypris:request_success_total{finished_reason="error"}', values: 0+1x60}
      - {series: 'cypris:time_to_first_token_seconds_bucket{le="1.0"}', values: 0+99x60}
      - {series: 'cypris:time_to_first_token_seconds_bucket{le="10.0"}', values: 0+100x60}
      - {series: 'cypris:time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+100x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[30m])', eval_time: 30m, exp_samples: []}

  - name: The scrape fails
    interval: 1m
    input_series:
      - {series: 'up{job="cypris", instance="nginx:2242"}', values: 1 0x5}
      - {series: 'up{job="another"}', values: 0x6}
    alert_rule_test:
      - alertname: CyprisDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, job: cypris, instance: "nginx:2242"}
            exp_annotations:
              summary: No metrics come from nginx:2242. The balancer, all frontends or all engines are away.

  - name: One of two replicas vanishes, and later the other stalls
    interval: 1m
    input_series:
      - {series: 'cypris:engine_ready{engine="a"}', values: 1x5 stale}
      - {series: 'cypris:engine_ready{engine="b"}', values: 1x20 0x10}
      - {series: 'cypris:engine_stalled{engine="b"}', values: 0x20 1x10}
    promql_expr_test:
      - {expr: &firing 'count by (alertname, engine) (ALERTS{alertstate="firing"})', eval_time: 10m, exp_samples: []}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="CyprisReplicaLost"}', value: 1}
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="CyprisReplicaLost"}', value: 1}
          - {labels: '{alertname="CyprisNotServing"}', value: 1}
          - {labels: '{alertname="CyprisEngineStalled", engine="b"}', value: 1}

  - name: Crashes and a NaN are told for a while
    interval: 1m
    input_series:
      - {series: 'cypris:worker_restarts_total{engine="a"}', values: 0x4 1x30}
      - {series: 'cypris:requests_not_finite_total{engine="b"}', values: 0x4 1x30}
      - {series: 'cypris:prompt_tokens_total{engine="c"}', values: 900+9x4 0+9x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="CyprisWorkersRestarted", engine="a"}', value: 1}
          - {labels: '{alertname="CyprisCoreRestarted", engine="c"}', value: 1}
          - {labels: '{alertname="CyprisLogitsNotFinite", engine="b"}', value: 1}
      - {expr: *firing, eval_time: 25m, exp_samples: []}

  - name: Overload
    interval: 1m
    input_series:
      - {series: cypris:num_requests_waiting, values: 40x20}
      - {series: cypris:num_preemptions_total, values: 0+30x20}
      - {series: 'cypris:time_to_first_token_seconds_bucket{le="5.0"}', values: 0+80x20}
      - {series: 'cypris:time_to_first_token_seconds_bucket{le="10.0"}', values: 0+100x20}
      - {series: 'cypris:time_to_first_token_seconds_bucket{le="+Inf"}', values: 0+100x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="CyprisRequestsQueue"}', value: 1}
          - {labels: '{alertname="CyprisCacheTooSmall"}', value: 1}
          - {labels: '{alertname="CyprisSlowFirstTokens"}', value: 1}

  - name: Errors are a share of all replicas' requests
    interval: 1m
    input_series:
      - {series: 'cypris:request_success_total{engine="a", finished_reason="stop"}', values: 0+90x10}
      - {series: 'cypris:request_success_total{engine="b", finished_reason="error"}', values: 0+10x10}
    alert_rule_test:
      - alertname: CyprisRequestsFail
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: 10% of requests end in an error.}
