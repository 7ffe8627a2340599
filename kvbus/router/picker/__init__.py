"""The front end that tells an Envoy gateway where each request goes. See docs/guides/gateway.md."""
