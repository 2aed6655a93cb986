# One broker and no logins: for one machine. See docs/deployment.md.
name: headrace

x-headrace: &headrace
  build: {context: ., dockerfile: ops/Dockerfile, target: example}
  environment:
    HEADRACE_ENV: compose
    HEADRACE_MASK_KEY:
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  volumes: ["workers:/workspace/.headrace"]

services:
  kafka:
    image: apache/kafka:4.2.2
    hostname: kafka
    restart: unless-stopped
    ports: ["127.0.0.1:${KAFKA_PORT:-9092}:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:19093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:${KAFKA_PORT:-9092}
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:19093
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:19092"]
      interval: 15s
      timeout: 15s
      start_period: 90s

  registry:
    image: confluentinc/cp-schema-registry:8.1.0
    restart: unless-stopped
    depends_on:
      kafka: {condition: service_healthy}
    ports: ["127.0.0.1:${REGISTRY_PORT:-8081}:8081"]
    environment:
      SCHEMA_REGISTRY_HOST_NAME: registry
      SCHEMA_REGISTRY_LISTENERS: http://0.0.0.0:8081
      SCHEMA_REGISTRY_KAFKASTORE_BOOTSTRAP_SERVERS: PLAINTEXT://kafka:19092
      SCHEMA_REGISTRY_KAFKASTORE_TOPIC_REPLICATION_FACTOR: 1
    healthcheck:
      # Bash alone, which the image's own start script needs too.
      test:
        - CMD
        - bash
        - -c
        - >-
          exec 3<>/dev/tcp/127.0.0.1/8081 && printf 'GET /subjects HTTP/1.0\r\n\r\n' >&3
          && read -r _ status _ <&3 && [ "$$status" = 200 ]
      interval: 5s
      timeout: 5s
      start_period: 90s

  redis:
    image: redis:8.2
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes"]
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s
      timeout: 5s
      start_period: 30s

  apply:
    <<: *headrace
    command: [apply]
    healthcheck: {disable: true}
    depends_on:
      kafka: {condition: service_healthy}
      registry: {condition: service_healthy}

  worker:
    <<: *headrace
    # With one host name and one volume, each replica locks the lowest free number there. That gives it a
    # name and a folder of its own, and both outlast its container.
    hostname: worker
    deploy: {replicas: 2}
    restart: unless-stopped
    stop_grace_period: 60s
    ports: ["127.0.0.1::9464"]
    depends_on:
      apply: {condition: service_completed_successfully}
      redis: {condition: service_healthy}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - >-
          import http.client as h; c = h.HTTPConnection('127.0.0.1', 9464); c.request('GET', '/readyz');
          exit(c.getresponse().status != 200)
      interval: 10s
      timeout: 10s
      start_period: 60s

volumes:
  kafka:
  redis:
  workers:
