"""The simulator behind `kvbus replay`, which is unrelated to an engine's replay socket.

Only what a plugin needs in order to add a scaler is public. See docs/guides/simulate.md.
"""

from kvbus.replay.scaling import Observation, Scaler

__all__ = ["Observation", "Scaler"]
