"""The server. A `listener.Listener` accepts clients, and an `Application` answers their requests."""
