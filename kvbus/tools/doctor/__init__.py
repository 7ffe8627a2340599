"""`kvbus doctor`: says why nothing matches. It knows no engine; their remedies come from the plugins."""
