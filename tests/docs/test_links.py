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
