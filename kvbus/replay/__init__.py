"""`kvbus replay`. Only what a plugin needs in order to add a scaler is public. See docs/replay.md."""

from kvbus.replay.scaling import Observation, Scaler

__all__ = ["Observation", "Scaler"]
