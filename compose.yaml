# Written by gen-ensemble. Change the spec and build again, rather than editing this file.
#
# `docker compose up --build` starts the server and sends it the sample request.
# `GEN_ENSEMBLE_CONTROL=poll PUBLISHED=FOLDER docker compose up --build triton` serves what `publish` writes there.
name: "deepfm"

services:
  triton:
    image: deepfm-triton
    build:
      context: .
      dockerfile: Dockerfile.triton
      args:
        BASE_IMAGE: ${BASE_IMAGE:-nvcr.io/nvidia/tritonserver:26.07-py3}
    ports:
      - "127.0.0.1:${HTTP_PORT:-8000}:8000"
      - "127.0.0.1:${GRPC_PORT:-8001}:8001"
      - "127.0.0.1:${METRICS_PORT:-8002}:8002"
    volumes:
      - type: bind
        source: ${PUBLISHED:-/dev/null}
        target: /published
        read_only: true
    environment:
      GEN_ENSEMBLE_CONTROL: ${GEN_ENSEMBLE_CONTROL:-none}
      GEN_ENSEMBLE_REPOSITORY: ${GEN_ENSEMBLE_REPOSITORY:-${PUBLISHED:+/published}}
      GEN_ENSEMBLE_POLL_SECONDS: ${GEN_ENSEMBLE_POLL_SECONDS:-}
      GEN_ENSEMBLE_CONTROL_TOKEN: ${GEN_ENSEMBLE_CONTROL_TOKEN:-}
      GEN_ENSEMBLE_CORES: ${GEN_ENSEMBLE_CORES:-}
      GEN_ENSEMBLE_METRICS: ${GEN_ENSEMBLE_METRICS:-true}
    shm_size: 1gb
    # Longer than the 30 seconds for which Triton drains.
    stop_grace_period: 40s
    healthcheck:
      test: ["CMD", "curl", "-fsS", "http://127.0.0.1:8000/v2/models/deepfm_ens/ready"]
      interval: 5s
      timeout: 5s
      retries: 3
      start_period: 10m

  request:
    image: deepfm-triton
    pull_policy: never
    depends_on:
      triton:
        condition: service_healthy
    network_mode: service:triton
    entrypoint:
      - curl
      - -fsS
      - --data-binary
      - "@/models/request.json"
      - http://127.0.0.1:8000/v2/models/deepfm_ens/infer
    healthcheck:
      disable: true
    restart: "no"
