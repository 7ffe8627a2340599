#!/bin/sh
# Makes the secrets that compose.yaml needs, beside it. Any that are already there are kept.
set -eu
cd "$(dirname "$0")"
umask 077

touch .env
for name in KVBUS_SECRET KVBUS_ROUTER_TOKEN NATS_BRIDGE_PASSWORD NATS_CONSUMER_PASSWORD NATS_OPERATOR_PASSWORD; do
    if ! grep -q "$name=" .env; then
        value=$(openssl rand -hex 32)
        [ -z "$(tail -c 1 .env)" ] || echo >> .env # an editor may have left the last line open
        echo "$name=$value" >> .env
    fi
done

# The container's user must be able to read the inner folder. The outer one keeps this machine's other users out.
mkdir -p secrets/router
[ -e secrets/router/api-keys ] || openssl rand -hex -out secrets/router/api-keys 32
chmod -R a+rX secrets/router
