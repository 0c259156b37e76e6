# docker compose up                      one service on the CPU, at localhost:8000
# docker compose up demur-gpu            the same on an NVIDIA GPU, at localhost:8001
# docker compose up balancer prometheus  two replicas over PostgreSQL, at localhost:8080
#
# The first admin key is in the log, once. The bundled certificate is a demonstration, so
# ports are published on loopback only. See docs/deployment.md for production use.

x-hardened: &hardened
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}  # It rotates; the default driver fills the disk.

x-environment: &environment
  DEMUR_DEMO: "1"
  DEMUR_ADMIN_KEY: ${DEMUR_ADMIN_KEY:-}
  DEMUR_GROUP_SECRET: ${DEMUR_GROUP_SECRET:-}

x-demur: &demur
  <<: *hardened
  build: .
  init: true
  stop_grace_period: 30s
  environment: *environment
  volumes: ["state:/var/lib/demur", /tmp]

services:
  demur:
    <<: *demur
    ports: ["127.0.0.1:8000:8000"]

  demur-gpu:
    <<: *demur
    profiles: [gpu]
    build: {context: ., args: {EXTRAS: all}}
    ports: ["127.0.0.1:8001:8000"]
    command: [serve, --device, cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  replica:
    <<: *demur
    profiles: [replicas]
    environment:
      <<: *environment
      DEMUR_DATABASE_URL: postgresql://demur@/demur?host=/run/postgresql
      DEMUR_WORKERS: ${DEMUR_WORKERS:-2}
    volumes: ["postgres-socket:/run/postgresql", /tmp]
    depends_on:
      postgres: {condition: service_healthy}
    deploy: {replicas: 2}

  # It has no network, and so no default password: only a container with its socket can reach it.
  postgres:
    <<: *hardened
    profiles: [replicas]
    image: postgres:17-bookworm
    user: postgres
    network_mode: none
    command: [postgres, -c, max_connections=300]
    environment: {POSTGRES_USER: demur, POSTGRES_HOST_AUTH_METHOD: trust}
    volumes: ["postgres:/var/lib/postgresql/data", "postgres-socket:/run/postgresql"]
    tmpfs: [/tmp]
    healthcheck:
      # Over TCP, because the socket also answers while the database is being initialised.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=demur]
      interval: 2s
      retries: 30

  balancer:
    <<: *hardened
    profiles: [replicas]
    image: nginx:1.28
    user: nginx
    entrypoint: [nginx, -p, /tmp, -c, /etc/demur/nginx.conf, -e, stderr]
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["./deploy/nginx:/etc/demur:ro"]
    tmpfs: ["/tmp:size=1g"]  # Buffered images are never written to disk.
    stop_grace_period: 30s
    depends_on: [replica]

  prometheus:
    <<: *hardened
    profiles: [replicas]
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

volumes:
  state:
  postgres:
  postgres-socket:
  prometheus:
