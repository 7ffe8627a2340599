# Envoy on port 8080, with `kvbus picker` choosing the engine for each request. See docs/guides/gateway.md.
#   envoy -c deploy/envoy/envoy.yaml
static_resources:
  listeners:
    - name: clients
      address:
        socket_address: {address: 127.0.0.1, port_value: 8080}
      filter_chains:
        - filters:
            - name: http
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: clients
                stream_idle_timeout: 600s  # a response that is not streamed is silent until it is whole
                route_config:
                  virtual_hosts:
                    - name: engines
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: engines, timeout: 0s}
                http_filters:
                  - name: picker
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
                      grpc_service:
                        envoy_grpc: {cluster_name: picker}
                      # Keep this false. Without the picker, a client's own header would choose the address.
                      failure_mode_allow: false
                      message_timeout: 600s  # a request may wait in the picker's queue
                      processing_mode:
                        request_header_mode: SEND
                        request_body_mode: FULL_DUPLEX_STREAMED
                        request_trailer_mode: SEND
                        response_header_mode: SEND
                        # FULL_DUPLEX_STREAMED also shows the picker first tokens and hits, at a cost for each chunk.
                        response_body_mode: NONE
                        # This keeps the picker's stream open, and so the request booked, until the response ends.
                        response_trailer_mode: SEND
                      metadata_options:
                        forwarding_namespaces:
                          untyped: [envoy.lb, envoy.lb.subset_hint]
                        receiving_namespaces:
                          untyped: [envoy.lb]
                  - name: router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: engines
      type: ORIGINAL_DST
      lb_policy: CLUSTER_PROVIDED
      original_dst_lb_config:
        use_http_header: true
        http_header_name: x-gateway-destination-endpoint
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          # vLLM and SGLang close an idle connection after 5 s, and a request that met that would fail.
          common_http_protocol_options: {idle_timeout: 4s}
          explicit_http_config: {http_protocol_options: {}}
      # Envoy's defaults allow only 1,024 requests at once.
      circuit_breakers:
        thresholds:
          - {max_connections: 100000, max_pending_requests: 100000, max_requests: 100000}

    - name: picker
      type: STRICT_DNS  # so that the address may be a name for several pickers
      dns_lookup_family: V4_PREFERRED
      load_assignment:
        cluster_name: picker
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: {address: 127.0.0.1, port_value: 9002}
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config: {http2_protocol_options: {}}
      # This checks no certificate, as the picker's is self-signed. With --tls-cert, add a validation_context.
      transport_socket:
        name: tls
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
          common_tls_context: {alpn_protocols: [h2]}
      # A stopping picker fails this check for --unready (2 s) before it closes its port. Envoy has to notice in
      # that time, so that new requests go to another picker.
      health_checks:
        - grpc_health_check: {service_name: envoy.service.ext_proc.v3.ExternalProcessor}
          tls_options: {alpn_protocols: [h2]}
          interval: 0.5s
          no_traffic_interval: 0.5s
          timeout: 2s
          unhealthy_threshold: 2
          healthy_threshold: 1
      # By default, Envoy ignores health once fewer than half of the pickers are healthy. With this, only if none is.
      common_lb_config:
        healthy_panic_threshold: {value: 1}
      circuit_breakers:
        thresholds:
          - {max_connections: 100000, max_pending_requests: 100000, max_requests: 100000}
