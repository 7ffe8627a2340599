"""Finds the prefixes that an engine cached before the bridge was listening, from prompts that it knows."""
