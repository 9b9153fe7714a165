# An engine on the GPUs, frontends behind nginx, Prometheus and Grafana. docs/deploy.md has the commands.
name: cypris

x-cypris: &cypris
  image: cypris:0.1.0
  pull_policy: never
  restart: unless-stopped
  stop_grace_period: 45s  # Longer than --drain-timeout.
  cap_drop: [ALL]
  ulimits: {nofile: 65536}

x-link: &link
  CYPRIS_ENGINE_KEY: ${CYPRIS_ENGINE_KEY:?set it to a secret, such as that of openssl rand -hex 32}
  CYPRIS_LOG_FORMAT: json

services:
  engine:
    <<: *cypris
    pull_policy: build
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [engine, "${MODEL:?set it to the model to serve}", --engine, "tcp://0.0.0.0:5555"]
    environment:
      <<: *link
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["cache:/cache"]
    shm_size: 2gb  # For NCCL.
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    healthcheck:
      test: [CMD, cypris, probe, --engine, "tcp://127.0.0.1:5555", --ready]
      interval: 15s
      timeout: 10s
      start_period: 30m

  frontend:
    <<: *cypris
    command: [frontend, --engine, "tcp://engine:5555"]
    environment:
      <<: *link
      CYPRIS_API_KEY: ${CYPRIS_API_KEY:-}
    deploy: {replicas: 3}
    depends_on: [engine]  # So that they stop first.

  nginx:
    image: nginx:1.28.0-alpine
    user: nginx
    entrypoint: [nginx, -p, /tmp, -e, stderr, -c, /etc/cypris/nginx.conf]
    restart: unless-stopped
    stop_grace_period: 45s  # The image's stop signal lets open requests finish.
    cap_drop: [ALL]
    ulimits: {nofile: 65536}
    volumes: ["./nginx:/etc/cypris:ro"]
    ports: ["${LISTEN:-127.0.0.1}:${PORT:-2242}:2242"]
    depends_on: [frontend]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.1
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to the password of the user admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/cypris.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/cypris.yml:ro
      - ./grafana/cypris.json:/etc/grafana/dashboards/cypris.json:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]

volumes:
  cache:
  grafana:
  prometheus:
