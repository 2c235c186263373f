"""torchvision's transforms, v1 and v2, by family."""
