import re

import pytest

from support.manual import PAGES, ROOT, anchors, links


def targets(page):
    """Each link within the project, as a file and an anchor."""
    local = [link.partition("#") for link in links(page) if "://" not in link]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in local]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_somewhere(page):
    for file, anchor in targets(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), f"{file.name} has no heading for #{anchor}"


def test_each_page_is_linked_from_the_readme():
    linked = {file for file, _ in targets(ROOT / "README.md")}
    assert set(ROOT.glob("docs/**/*.md")) <= linked


def test_each_page_that_the_code_names_exists():
    sources = [
        path
        for folder in ("kvbus", "plugins", "benchmarks", "harness", "examples", "deploy")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".yaml", ".yml", ".conf", ".toml")
    ]
    named = {name for path in sources for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert {name for name in named if not (ROOT / name).exists()} == set()
