# NATS, one bridge and a router. List your engines in config/kvbus.toml.
name: kvbus

x-kvbus: &kvbus
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    KVBUS_BUS: nats://nats:4222
    KVBUS_SECRET: ${KVBUS_SECRET:?set it to a long random text}
  depends_on: [nats]
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]

services:
  nats:
    image: nats:2-alpine
    restart: unless-stopped

  bridge:
    <<: *kvbus
    # A polled engine must have one reader. A fixed name makes Compose refuse to scale this service.
    container_name: kvbus-bridge
    command: [bridge, --config, /etc/kvbus/kvbus.toml, --metrics, "0.0.0.0:7610"]
    ports: ["127.0.0.1:7610:7610"]
    volumes:
      - ./config:/etc/kvbus:ro # the folder, as a mounted file would miss an editor's rename
      - state:/var/lib/kvbus

  router:
    <<: *kvbus
    command: [router, --host, 0.0.0.0, --port, "8090"]
    ports: ["127.0.0.1:8090:8090"]
    stop_grace_period: 35s # requests have 30 s to finish

volumes:
  state:
