"""Makes each worker's accuracy follow what routers report of the engine's real hits. It does no I/O."""
