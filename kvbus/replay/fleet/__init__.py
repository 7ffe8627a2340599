"""The simulated fleet. Times are milliseconds."""
