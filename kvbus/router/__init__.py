"""`kvbus router`: the consumer as an HTTP service, and a proxy in front of the fleet. See docs/router.md.

`core` decides where a request goes. `proxy`, `api` and `picker` are its front ends, `server` has the HTTP that they
share, and `client` talks to the engines. `service` and `picker_service` put them together, on `lifecycle`.
"""
