"""How many uint8 levels a kernel may be from torchvision v2 on the same input and parameters, and why.

docs/transforms.md prints this table. Steps that are not listed are exact.
"""

TOLERANCES = {
    "bilinear resize": (1, "On CPUs without AVX2, torchvision filters in floats and rounds once."),
    "bicubic resize": (2, "In steep shrinks, float32 cannot hold torchvision's fixed-point sums exactly."),
    "bilinear warp": (1, "Positions and sums are float32, and only some processors fuse a multiply and an add."),
    "nearest warp": (0, "A position within float32's error of the edge between two pixels may take either."),
    "blur": (1, "Two passes without the faintest taps round the other way from one 2-D sum, in under 0.2% of values."),
    "sharpness": (1, "The last multiply and add are fused only on processors that can, in torch and here."),
    "grey": (1, "A weighted sum is truncated, and only some processors fuse a multiply and an add."),
    "saturation": (1, "As for grey."),
    "contrast": (1, "As for grey; and torch sums the mean in float32, which is not exact for large images."),
    "colour of floats": (0.001, "The same roundings, with no truncation to enlarge them."),
}


def allowed(step):
    return TOLERANCES[step][0]
