"""What each release promised, held against today's code. CONTRIBUTING.md says how to add a release.

Nothing here imports a private module of kvbus, so these tests need no edit when one moves.
"""
