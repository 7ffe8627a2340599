"""What every other package may use: errors, shared terms, hashing, settings and plugin loading."""
