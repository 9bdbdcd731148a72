# The server on the CPU, with Prometheus and Grafana. For a GPU, add docker-compose.gpu.yml.
name: sharpserve

services:
  sharpserve:
    build:
      context: .
      target: cpu
    image: sharpserve:cpu
    pull_policy: build  # It is on no registry.
    init: true
    restart: unless-stopped
    stop_grace_period: 35s  # More than the 25 s drain. Raise both together.
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["data:/data"]
    env_file:
      - path: .env  # Any SHARPSERVE_ variable.
        required: false
    environment:
      SHARPSERVE_MODEL:
      SHARPSERVE_API_KEY:
      HF_TOKEN:
      SHARPSERVE_HOST: 0.0.0.0
      SHARPSERVE_PORT: 8000
      SHARPSERVE_ALLOWED_HOSTS: sharpserve,${SHARPSERVE_ALLOWED_HOSTS:-}  # Checked unless there is a key.

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./docker/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    configs:
      - source: api_key
        target: /run/sharpserve_api_key

  grafana:
    image: grafana/grafana:12.3.1
    restart: unless-stopped
    depends_on: [prometheus]
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./docker/grafana/grafana.ini:/etc/grafana/grafana.ini:ro
      - ./docker/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./docker/grafana/dashboards:/etc/grafana/dashboards:ro

configs:
  api_key:
    content: ${SHARPSERVE_API_KEY:-unused}  # A server without a key ignores it.

volumes:
  data:
  prometheus:
