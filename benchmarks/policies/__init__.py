"""The routing policies under many simulated loads."""
