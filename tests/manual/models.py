"""Stand-ins for trained models, with the same calls and results."""

from types import SimpleNamespace

import torch
from torch import nn


def classifier():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))


class Detector(nn.Module):
    """As torchvision's: losses with targets, and without them a dict for each image."""

    def forward(self, images, targets=None):
        if targets is not None:
            return {"boxes": sum(target["boxes"].sum() for target in targets)}
        found = {"boxes": torch.tensor([[1.0, 2, 8, 9]]), "labels": torch.tensor([1]), "scores": torch.ones(1)}
        return [found] * len(images)


class BoxesAndDepth(nn.Module):
    def forward(self, images):
        return {"found": torch.full((len(images), 1, 4), 4.0), "depth": images[:, :1]}


class Detr(nn.Module):
    """As the DetrForObjectDetection of transformers, with two queries and eight classes."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(3, 2 * (4 + 9))

    @classmethod
    def from_pretrained(cls, name):
        return cls()

    def forward(self, images):
        queries = self.head(images.mean((2, 3))).unflatten(1, (2, -1))
        return SimpleNamespace(pred_boxes=queries[..., :4].sigmoid(), logits=queries[..., 4:])
