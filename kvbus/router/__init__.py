"""`kvbus router`: the consumer as an HTTP service, and a proxy in front of the fleet. See docs/router.md.

`core` decides where a request goes. `proxy` and `api` are its two front ends, and `server` is the HTTP
server that they share. `service` puts them together.
"""
