import re

Release = tuple[int, int, int]


def release_of(version: str | None) -> Release | None:
    """None if it is not known. A build from a checkout with no tags calls itself 0.0.0."""
    numbers = re.match(r"v?(\d+)\.(\d+)(?:\.(\d+))?", (version or "").strip().lower())
    if not numbers:
        return None
    release = int(numbers[1]), int(numbers[2]), int(numbers[3] or 0)
    return release if any(release) else None
