"""Each recorder drives an engine's real cache code with no model, in that engine's own environment."""
