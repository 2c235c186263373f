"""How far a kernel may be from torchvision, and why. Run this module to write the manual's table."""

import re
from pathlib import Path
from typing import NamedTuple

MANUAL = Path(__file__).parents[2] / "docs" / "transforms.md"


class Tolerance(NamedTuple):
    levels: float  # of 255
    reason: str


TOLERANCES = {
    "bilinear resize": Tolerance(1, "On CPUs without AVX2, torchvision filters in floats and rounds once."),
    "bicubic resize": Tolerance(
        2, "A weight that lies on a rounding tie may go either way, and the negative lobes enlarge that."
    ),
    "lanczos resize": Tolerance(2, "Weights have 16 bits, not Pillow's 22, and the negative lobes enlarge that."),
    "box resize": Tolerance(1, "Weights have 16 bits, where Pillow's have 22."),
    "hamming resize": Tolerance(1, "As for box."),
    "smooth warp of a PIL image": Tolerance(
        1, "Sums are float32, and truncated. A centre exactly on the picture's edge may fall on either side."
    ),
    "hue of a PIL image": Tolerance(1, "The way back from 8-bit HSV is in float32."),
    "timm's AugMix": Tolerance(1, "The mix is truncated once, and twice in timm."),
    "bilinear warp": Tolerance(
        1, "Positions and sums are float32, and only some processors fuse a multiply and an add."
    ),
    "nearest warp": Tolerance(0, "A position within float32's error of the edge between two pixels may take either."),
    "blur": Tolerance(
        1, "Two passes without the faintest taps round the other way from one 2-D sum, in under 0.2% of values."
    ),
    "sharpness": Tolerance(1, "The last multiply and add are fused only on processors that can, in torch and here."),
    "grey": Tolerance(1, "A weighted sum is truncated, and only some processors fuse a multiply and an add."),
    "saturation": Tolerance(1, "As for grey."),
    "contrast": Tolerance(1, "As for grey; and torch sums the mean in float32, which is not exact for large images."),
    "colour of floats": Tolerance(0.001, "The same roundings, with no truncation to enlarge them."),
    "bilinear warp of floats": Tolerance(0.1, "A position's float32 error, times the step between two pixels."),
    "filter of floats": Tolerance(0.001, "A blur or sharpening sums its float32 terms in another order."),
}


def allowed(step):
    return TOLERANCES[step].levels


def allowed_for_resize(interpolation):
    """Nearest is exact."""
    return 0 if "nearest" in interpolation.value else allowed(f"{interpolation.value} resize")


def manual_with_table():
    rows = "".join(f"| {step} | {levels} | {reason} |\n" for step, (levels, reason) in TOLERANCES.items())
    table = re.compile(r"(?<=\| --- \| ---: \| --- \|\n)(.+\n)*")
    before, heading, after = MANUAL.read_text(encoding="utf-8").partition("| step | levels of 255 | reason |\n")
    assert heading, "The manual has lost its table of tolerances."
    return before + heading + table.sub(rows, after, count=1)


if __name__ == "__main__":
    MANUAL.write_text(manual_with_table(), encoding="utf-8")
