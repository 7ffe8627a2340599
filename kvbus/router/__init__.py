"""`kvbus router`: the consumer as an HTTP service, and a proxy in front of the fleet. See docs/router.md."""
