# A server, Prometheus and a Grafana dashboard:
#   export TENSORPIER_KEY=$(openssl rand -hex 16)
#   docker compose --file deploy/compose.yaml up --build
name: tensorpier

services:
  tensorpier:
    build:
      context: ..
      target: cpu
      args:
        EXTRAS: ${EXTRAS:-s3}
    image: tensorpier
    command: [--example, --models=/models]
    environment:
      TENSORPIER_KEY: ${TENSORPIER_KEY:?set it to a key of your choice, which becomes the admin's}
      TENSORPIER_MODEL: ${TENSORPIER_MODEL:-}
      TENSORPIER_LOG_FORMAT: json
      HF_TOKEN:
    ports: ["8000:8000", "8001:8001"]
    volumes:
      - ${MODELS:-./models}:/models:ro
      - state:/var/lib/tensorpier
      - scratch:/tmp
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than drain_seconds.
    stop_grace_period: 30s
    restart: unless-stopped

  # These two show every tenant's use and ask for no key, so they are published on loopback only.
  prometheus:
    image: docker.io/prom/prometheus:v2.53.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - prometheus:/prometheus
    secrets: [key]
    restart: unless-stopped

  grafana:
    image: docker.io/grafana/grafana:11.6.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/key
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/tensorpier.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    secrets: [key]
    depends_on: [prometheus]
    restart: unless-stopped

secrets:
  key:
    environment: TENSORPIER_KEY

volumes:
  state:
  scratch:
  prometheus:
