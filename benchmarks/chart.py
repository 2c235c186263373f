"""The README's chart."""

from html import escape

WIDTH, MARGIN, ROW, BAR, LONGEST = 720, 16, 46, 14, 620
MOST_LETTERS = 88
TITLE = "Speed, as a multiple of the peer's. The line marks the peer, at 1×."

# The chart brings its own background, since a page's theme need not be the system's.
STYLE = """\
text { font: 14px system-ui, sans-serif; fill: #1f2328 } .card { fill: #fff; stroke: #d1d9e0 }
.peer { fill: #59636e } .ratio { font-weight: 600 } .bar { fill: #2f81f7 } line { stroke: #1f2328; stroke-width: 2 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .card { fill: #0d1117; stroke: #3d444d } .peer { fill: #9198a1 } line { stroke: #f0f6fc }
}"""


def draw(rows: list[tuple[str, str, float]]) -> str:
    unit = LONGEST / max([1, *(ratio for _, _, ratio in rows)])
    height, one = 44 + ROW * len(rows), round(MARGIN + unit)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}">',
        f"<title>{TITLE}</title>",
        f"<style>\n{STYLE}\n</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6"/>',
    ]
    for number, (ours, peer, ratio) in enumerate(rows):
        top, length = 34 + ROW * number, round(ratio * unit)
        if len(ours + peer) > MOST_LETTERS:
            raise ValueError(f"{ours!r} and {peer!r} do not fit on a line. Shorten them to {MOST_LETTERS} letters.")
        label = f'{escape(ours.replace("`", ""))} <tspan class="peer" dx="4">vs {escape(peer)}</tspan>'
        lines += [
            f'<text x="{MARGIN}" y="{top - 7}">{label}</text>',
            f'<rect class="bar" x="{MARGIN}" y="{top}" width="{length}" height="{BAR}" rx="2"/>',
            f'<line x1="{one}" x2="{one}" y1="{top - 2}" y2="{top + BAR + 2}"/>',
            f'<text class="ratio" x="{MARGIN + length + 8}" y="{top + BAR - 2}">{ratio:.1f}×</text>',
        ]
    return "\n".join([*lines, f'<text class="peer" x="{MARGIN}" y="{height - 14}">{TITLE}</text>', "</svg>", ""])
