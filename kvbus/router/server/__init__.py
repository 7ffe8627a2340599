"""The router's HTTP ports: who may use a route, JSON bodies and the OpenAPI document."""
