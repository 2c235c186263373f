"""How many uint8 levels a kernel may be from torchvision. The table, with the reasons, is in the manual."""

import re
from pathlib import Path

_MANUAL = (Path(__file__).parents[2] / "docs" / "transforms.md").read_text(encoding="utf-8")


def allowed(step):
    return float(re.search(rf"^\| {step} \| ([\d.]+) \|", _MANUAL, re.MULTILINE)[1])
