# NATS, one bridge and a router. List your engines in config/kvbus.toml, and run compose-secrets.sh first.
name: kvbus

x-kvbus: &kvbus
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  depends_on: [nats]
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]

services:
  nats:
    image: nats:2-alpine
    command: [nats-server, --config, /etc/kvbus/permissions.conf]
    environment: # the server parses each as a value of its config, so each needs the inner quotes
      BRIDGE_PASSWORD: '"${NATS_BRIDGE_PASSWORD:?run deploy/compose-secrets.sh}"'
      CONSUMER_PASSWORD: '"${NATS_CONSUMER_PASSWORD:?run deploy/compose-secrets.sh}"'
      OPERATOR_PASSWORD: '"${NATS_OPERATOR_PASSWORD:?run deploy/compose-secrets.sh}"'
    volumes: ["./nats:/etc/kvbus:ro"]
    restart: unless-stopped

  bridge:
    <<: *kvbus
    # A polled engine must have one reader. A fixed name makes Compose refuse to scale this service.
    container_name: kvbus-bridge
    command: [bridge, --config, /etc/kvbus/kvbus.toml, --metrics, "0.0.0.0:7610"]
    environment:
      KVBUS_BUS: nats://bridge:${NATS_BRIDGE_PASSWORD}@nats:4222
      KVBUS_SECRET: ${KVBUS_SECRET:?run deploy/compose-secrets.sh}
      XDG_STATE_HOME: /var/lib/kvbus
    ports: ["127.0.0.1:7610:7610"]
    volumes:
      - ./config:/etc/kvbus:ro # the folder, as a mounted file would miss an editor's rename
      - state:/var/lib/kvbus

  router:
    <<: *kvbus
    command: [router, --host, 0.0.0.0, --port, "8090", --api-keys, /etc/kvbus/api-keys]
    environment:
      KVBUS_BUS: nats://consumer:${NATS_CONSUMER_PASSWORD}@nats:4222
      KVBUS_SECRET: ${KVBUS_SECRET}
      KVBUS_ROUTER_TOKEN: ${KVBUS_ROUTER_TOKEN:?run deploy/compose-secrets.sh}
    ports: ["127.0.0.1:8090:8090"]
    volumes: ["./secrets/router:/etc/kvbus:ro"]
    stop_grace_period: 35s # requests have 30 s to finish

  # For one command at a time: docker compose run --rm operator drain gpu-1:8000
  operator:
    <<: *kvbus
    profiles: [operator]
    restart: "no"
    environment:
      KVBUS_BUS: nats://operator:${NATS_OPERATOR_PASSWORD}@nats:4222
      KVBUS_SECRET: ${KVBUS_SECRET}

volumes:
  state:
