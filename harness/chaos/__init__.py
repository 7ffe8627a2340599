"""Real processes under load, killed and frozen in turn: make chaos"""
