"""Writes a release's data files, with the code of its commit. CONTRIBUTING.md has the command."""
