"""What the cache saved, why each other token missed, and what more cache would buy. See docs/guides/report.md."""
