"""Counts, from the bus alone, the tokens that a fleet computed again. It works beside any router."""
