"""The simulated engine. Times are milliseconds."""
