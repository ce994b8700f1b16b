# One machine, with every service. In this folder:
#   ./make-secrets.sh cartpole && docker compose up --build --detach
# docs/containers.md has the rest.
name: mqrl

x-settings: &settings
  MQRL_RUN: ${RUN_NAME:?run ./make-secrets.sh RUN first}
  MQRL_STORE: s3://mqrl/runs
  MQRL_HTTP: 0.0.0.0:9100
  MQRL_LOG_FORMAT: json
  AWS_ENDPOINT_URL: http://seaweedfs:8333
  AWS_ACCESS_KEY_ID: &access-key ${S3_ACCESS_KEY:?run ./make-secrets.sh RUN first}
  AWS_SECRET_ACCESS_KEY: &secret-key ${S3_SECRET_KEY:?run ./make-secrets.sh RUN first}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-as-learner: &as-learner
  <<: *settings
  MQRL_REDIS: ${LEARNER_REDIS:?run ./make-secrets.sh RUN first}

x-as-collector: &as-collector
  <<: *settings
  MQRL_REDIS: ${COLLECTOR_REDIS:?run ./make-secrets.sh RUN first}

x-container: &container
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["./project:/project:ro"]

x-role: &role
  <<: *container
  # A role exits with status 0 when its run has finished, and should then stay down.
  restart: on-failure:10
  stop_grace_period: 15s
  depends_on:
    init: {condition: service_completed_successfully}
    valkey: {condition: service_healthy}
  healthcheck:
    test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:9100/readyz')"]
    interval: 15s
    start_period: 1m

x-collector-image: &collector-image
  build: {context: .., dockerfile: deploy/Dockerfile, target: collector, args: {EXTRAS: "${EXTRAS:-}"}}

x-learner-image: &learner-image
  build: {context: .., dockerfile: deploy/Dockerfile, target: learner, args: {EXTRAS: "${EXTRAS:-}", CUDA: "${CUDA:-}"}}

services:
  valkey:
    image: valkey/valkey:9.1
    command: [valkey-server, /config/redis.conf, --bind, 0.0.0.0, --aclfile, /secrets/users.acl, --dir, /data]
    volumes: ["./redis/redis.conf:/config/redis.conf:ro", "valkey:/data"]
    secrets: [{source: users, target: /secrets/users.acl}]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, "valkey-cli ping 2>&1 | grep -q NOAUTH"]
      interval: 2s
      start_period: 1m

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      # Only S3 asks for a key, so the master, volume and filer stay inside this container.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=256
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: {AWS_ACCESS_KEY_ID: *access-key, AWS_SECRET_ACCESS_KEY: *secret-key}
    volumes: ["seaweedfs:/data"]
    restart: unless-stopped

  bucket:
    <<: [*container, *collector-image]
    entrypoint: [python, /make_bucket.py]
    command: [mqrl]
    environment: *settings
    volumes: ["./make_bucket.py:/make_bucket.py:ro"]
    depends_on: [seaweedfs]

  init:
    <<: [*container, *learner-image]
    command: [init, run.toml, --set, learner.device=auto] # compose.gpu.yaml makes it cuda
    environment: *settings
    depends_on:
      bucket: {condition: service_completed_successfully}

  learner:
    <<: [*role, *learner-image]
    command: [learner]
    environment: *as-learner
    stop_grace_period: 45s
    tmpfs: ["/tmp:exec"] # torch.compile loads what it builds there, and Docker's default is noexec

  evaluator:
    <<: [*role, *learner-image]
    command: [evaluator]
    environment: *as-collector

  autoscaler:
    <<: [*role, *collector-image]
    command: [autoscaler]
    environment: *as-learner

  # Its replicas share the count that the autoscaler asks for.
  collector:
    <<: [*role, *collector-image]
    command: [collector, --count, auto]
    environment: *as-collector

  gateway:
    <<: [*role, *collector-image]
    profiles: [gateway]
    command: [gateway, --bind, "tcp://0.0.0.0:5555", --keys, /secrets]
    environment: *as-collector
    secrets:
      - {source: gateway, target: /secrets/gateway.secret}
      - {source: gateway-client, target: /secrets/client.allowed}
    ports: ["${GATEWAY_HOST:-127.0.0.1}:5555:5555"]

  # It has no password, so it publishes no port.
  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/config/prometheus.yml, --storage.tsdb.path=/prometheus]
    volumes: ["./monitoring:/config:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run ./make-secrets.sh RUN first}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /dashboards/mqrl.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
    volumes:
      - ./monitoring/grafana-source.yml:/etc/grafana/provisioning/datasources/mqrl.yml:ro
      - ./monitoring/grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/mqrl.yml:ro
      - ./monitoring/dashboard.json:/dashboards/mqrl.json:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]
    restart: unless-stopped

secrets:
  users: {file: ./secrets/users.acl}
  gateway: {file: ./secrets/gateway/gateway.secret}
  gateway-client: {file: ./secrets/gateway/client.allowed}

volumes:
  valkey:
  seaweedfs:
  prometheus:
  grafana:
