# Set POSTGRES_PASSWORD and KERNELPICK_API_KEY, then:
#   docker compose -f docker/compose.yaml up --build
# `--profile cuda` adds a replica on a GPU, at port 8001.
name: kernelpick

x-service: &service
  environment:
    KERNELPICK_DB: postgresql://kernelpick@database/kernelpick
    PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    KERNELPICK_API_KEY: ${KERNELPICK_API_KEY:?choose a key for the service}
    KERNELPICK_SELECT_KEY: ${KERNELPICK_SELECT_KEY:-}
    KERNELPICK_LEARN: ${KERNELPICK_LEARN:-false}
  depends_on:
    database:
      condition: service_healthy
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 130s
  restart: unless-stopped

services:
  cpu:
    <<: *service
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    ports: ["127.0.0.1:8000:8000"]

  cuda:
    <<: *service
    profiles: [cuda]
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
    ports: ["127.0.0.1:8001:8000"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  database:
    image: postgres:17
    environment:
      POSTGRES_USER: kernelpick
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, kernelpick]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  database:
