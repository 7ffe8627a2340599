"""Reads the manual's pages: their code blocks, commands, links and headings."""

import re
import shlex
import textwrap
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PATTERNS = ("*.md", "docs/**/*.md", "schemas/*.md", "examples/*/*.md", "deploy/*/*.md", "harness/*.md")
PAGES = [path for pattern in PATTERNS for path in sorted(ROOT.glob(pattern))]

_BLOCK = re.compile(r"(?:^ *<!-- (.*?) -->\n+)?^( *)```(\w*)\n((?s:.*?))^\2```$", re.MULTILINE)


class Block(NamedTuple):
    where: str
    language: str
    text: str
    note: str  # an HTML comment just before it: "from PATH" or "not run: WHY"


def blocks(page):
    text = page.read_text()
    for found in _BLOCK.finditer(text):
        line = text.count("\n", 0, found.start(4))
        yield Block(f"{page.relative_to(ROOT)}:{line}", found[3], textwrap.dedent(found[4]), found[1] or "")


def commands(block):
    """The words of each simple command. Pipes, lists and redirections are taken apart."""
    pending = ""
    for line in block.text.replace("\\\n", " ").splitlines(keepends=True):
        if block.language == "console" and not pending and not line.startswith("$ "):
            continue
        pending += line.removeprefix("$ ")
        lexer = shlex.shlex(pending, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            words = list(lexer)
        except ValueError:  # a quote goes on in the next line
            continue
        pending = ""
        for is_operator, group in groupby(words, lambda word: bool(re.fullmatch(r"[|&;<>()]+", word))):
            if not is_operator:
                yield list(group)
    assert not pending, f"{block.where}: a quote is not closed"


def _prose(page):
    return _BLOCK.sub("", page.read_text())


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", _prose(page)))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)$", _prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
