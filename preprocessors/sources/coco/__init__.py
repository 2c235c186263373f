"""COCO annotations, as a file or as torchvision's dataset."""
