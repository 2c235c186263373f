"""A stand-in for a trained model, with the same calls and results."""

from types import SimpleNamespace

from torch import nn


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
