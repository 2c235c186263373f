from urllib.parse import unquote, urlsplit

import pytest

from tests.manual import pages


def broken_links(page):
    def resolves(link):
        target = page.parent / unquote(link.path) if link.path else page
        return target.exists() and (not link.fragment or unquote(link.fragment) in pages.anchors(target))

    return [link.geturl() for link in map(urlsplit, pages.links(page)) if not link.scheme and not resolves(link)]


@pytest.mark.parametrize("page", pages.EVERY_PAGE, ids=pages.name)
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Is `x=1` on?\n\n## Twice\n\n## Twice\n\n```sh\n# comment\n```\n\n"
        "[a](#is-x1-on) [b](page.md#twice-1) [c](#twice-2) [d](#comment) ![e](gone.svg) `[f](code)`\n\n"
        "| table |\n| --- |\n| [g](gone.md) |\n"
    )
    assert broken_links(page) == ["#twice-2", "#comment", "gone.svg", "gone.md"]
