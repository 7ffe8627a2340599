"""`kvbus router`: the consumer as an HTTP service, and a proxy in front of the fleet. See docs/router.md.

`core` decides where a request goes. `proxy` and `api` are its two front ends, `server` is the HTTP server that
they share, and `client` talks to the engines. `service` puts them together.
"""
