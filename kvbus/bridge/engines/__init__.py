"""Looks after each running engine: asks it about itself and its load, and decides which endpoints to read."""
