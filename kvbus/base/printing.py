"""Makes text from the network safe to print on a terminal."""


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot move the cursor or forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
