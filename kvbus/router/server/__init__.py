"""The HTTP server that the front ends share: routes, JSON bodies, errors and the OpenAPI document."""
