# Series have the label `engine` where there are several replicas. The latencies are a start: set your own.
groups:
  - name: cypris
    rules:
      - alert: CyprisDown
        expr: up{job="cypris"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No metrics come from {{ $labels.instance }}. The balancer, all frontends or all engines are away.

      - alert: CyprisNotServing
        expr: max by (instance) (cypris:engine_ready) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No engine serves a model. They are loading, stalled or draining, or it was unloaded.

      - alert: CyprisReplicaLost
        expr: sum by (instance) (cypris:engine_ready) < max_over_time(sum by (instance) (cypris:engine_ready)[1h:1m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Fewer engines serve than did within the last hour.

      - alert: CyprisEngineStalled
        expr: cypris:engine_stalled == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: An engine's workers make no progress.

      - alert: CyprisWorkersRestarted
        expr: increase(cypris:worker_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: An engine has restarted its workers. Its log has the cause.

      - alert: CyprisCoreRestarted
        expr: resets(cypris:prompt_tokens_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: An engine's core has started anew, and its stored responses are gone.

      - alert: CyprisRequestsFail
        expr: |
          sum by (instance) (rate(cypris:request_success_total{finished_reason="error"}[5m]))
            / sum by (instance) (rate(cypris:request_success_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests end in an error."

      - alert: CyprisLogitsNotFinite
        expr: increase(cypris:requests_not_finite_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The model has given NaN. Look at its dtype, its adapters and the card.

      - alert: CyprisRequestsQueue
        expr: min_over_time(cypris:num_requests_waiting[1m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An engine's queue has not been empty for ten minutes. Add a replica.

      - alert: CyprisCacheTooSmall
        expr: rate(cypris:num_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests keep being sent back to the queue for want of KV pages.

      - alert: CyprisSlowFirstTokens
        expr: histogram_quantile(0.95, sum by (instance, le) (rate(cypris:time_to_first_token_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in twenty waits over 5 s for its first token.
