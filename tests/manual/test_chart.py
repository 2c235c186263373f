from xml.etree import ElementTree

import pytest

from release_tests import chart
from tests.manual.pages import ROOT

README = """\
## Speed

| ours | beside | speed |
| --- | --- | --- |
| `a` & <b> | [c](c.md) | 4.0× |
| d | the same | **0.5×** |

| another | table | 9× |
"""


def test_the_committed_chart_is_current():
    drawn = chart.draw(chart.read_table((ROOT / "README.md").read_text()))
    assert (ROOT / "docs/speed.svg").read_text() == drawn, "Run python release_tests/chart.py"


def test_bars_are_to_scale_and_labels_stay_text():
    svg = ElementTree.fromstring(chart.draw(chart.read_table(README)))
    long, short = (float(bar.get("width")) for bar in svg.iterfind("*[@class='bar']"))
    assert short == pytest.approx(long / 8, abs=0.5)
    texts = ["".join(text.itertext()) for text in svg.iterfind("{*}text")]
    assert texts[:4] == ["a & <b> vs c", "4.0×", "d vs c", "0.5×"]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [("## Speed", "## Pace", "no table"), ("4.0×", "fast", "a ratio"), ("<b>", "b" * 90, "do not fit")],
)
def test_a_table_that_cannot_be_drawn_is_refused(old, new, words):
    with pytest.raises(ValueError, match=words):
        chart.draw(chart.read_table(README.replace(old, new)))
