"""Network plumbing: addresses, DNS, keys, ZMQ sockets, listening, and the HTTP client for engines."""
