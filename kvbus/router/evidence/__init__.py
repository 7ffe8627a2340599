"""Tells each bridge how its workers' predicted hits compared with the reported ones."""
