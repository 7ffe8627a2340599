"""What tests, live runs and benchmarks share. It is not installed with kvbus; README.md describes it."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build"
