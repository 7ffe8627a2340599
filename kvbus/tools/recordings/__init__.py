"""Recordings of what an engine sent and what it answered, and the two ways to play them."""
