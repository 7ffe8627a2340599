# From the root of the checkout: docker build -f deploy/Dockerfile -t kvbus:0.1.0 .
FROM python:3.11-bookworm AS build
WORKDIR /src
COPY . .
RUN python -m venv /opt/kvbus \
    && /opt/kvbus/bin/pip install --no-cache-dir --constraint requirements-dev.txt \
        ".[kubernetes,nkeys,otel,picker]" "./plugins/vllm[bridge]" ./plugins/sglang ./plugins/trtllm

FROM python:3.11-slim-bookworm
COPY --from=build /opt/kvbus /opt/kvbus
ENV PATH=/opt/kvbus/bin:$PATH XDG_STATE_HOME=/var/lib/kvbus
RUN install -d -o 65532 -g 65532 -m 700 /var/lib/kvbus
WORKDIR /var/lib/kvbus
USER 65532:65532
# The bus and its snapshots, the bridge's metrics, the router, and the picker with its health and metrics.
EXPOSE 7600 7601 7610 8090 9002 9003 9090
ENTRYPOINT ["kvbus"]
CMD ["--help"]
