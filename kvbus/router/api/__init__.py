"""The front end that answers questions about the fleet: queries, reservations and operations."""
