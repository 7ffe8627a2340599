"""The operator's tools: `doctor`, the monitors `top` and `tail`, and the commands that use recordings."""
