"""Real engines on a CPU: how each is installed and started, and the small models that they load."""
