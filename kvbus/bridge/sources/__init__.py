"""The sockets and HTTP requests that bring an engine's events to a feed."""
