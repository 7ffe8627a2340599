"""The simulated engine. Times are milliseconds.

`scheduler` and `cache` model one rank. `kvbus replay` runs them on a simulated `clock`. `server` runs them on
the wall clock, where a plugin's `Imitation` makes them pass for a real engine.
"""
