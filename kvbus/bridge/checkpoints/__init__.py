"""Saves the workers to disk, so that a bridge that restarts still knows what their caches hold."""
