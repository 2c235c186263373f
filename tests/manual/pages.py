"""The project's Markdown, as a renderer reads it."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EVERY_PAGE = sorted({*MANUAL, *ROOT.glob("*.md"), *ROOT.glob("release_tests/*.md"), *ROOT.glob("examples/*.md")})


def name(page):
    return str(page.relative_to(ROOT))


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def code_blocks(page):
    """Each block of Python, after as many empty lines as put it on its own line numbers."""
    fences = [token for token in _tokens(page) if token.type == "fence" and token.info in ("python", "py")]
    return ["\n" * (fence.map[0] + 1) + fence.content for fence in fences]


def links(page):
    spans = [span for token in _tokens(page) for span in token.children or []]
    return [span.attrs.get("href") or span.attrs["src"] for span in spans if span.type in ("link_open", "image")]


def anchors(page):
    """As GitHub makes them from the headings."""
    found, tokens = [], _tokens(page)
    for heading in (tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"):
        found.append(
            re.sub(r"[^\w\- ]", "", "".join(span.content for span in heading.children)).lower().replace(" ", "-")
        )
    return {f"{each}-{repeat}" if repeat else each for each in found for repeat in range(found.count(each))}
