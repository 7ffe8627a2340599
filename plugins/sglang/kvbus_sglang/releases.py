import re

Release = tuple[int, int, int]


def release_of(version: str | None) -> Release | None:
    """Parse a version, or return None if it is unknown. A build from an untagged checkout says 0.0.0."""
    numbers = re.match(r"v?(\d+)\.(\d+)(?:\.(\d+))?", (version or "").strip().lower())
    if not numbers:
        return None
    release = int(numbers[1]), int(numbers[2]), int(numbers[3] or 0)
    return release if any(release) else None
