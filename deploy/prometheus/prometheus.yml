# For both `make cluster` and compose.yaml, which differ only in targets.yml.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # Every frontend shows the metrics of all engines. So the one target is the balancer: with a target for each
  # frontend, sums would count everything several times.
  - job_name: cypris
    file_sd_configs:
      - files: [targets.yml]
