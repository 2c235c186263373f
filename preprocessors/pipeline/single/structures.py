"""torchvision v2's several arguments, and its dicts and tuples of tv_tensors."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors.ops.base import Kind
from preprocessors.pipeline.pipeline import Pipeline
from preprocessors.pipeline.rows.user_code import hand_over
from preprocessors.pipeline.seeds import RowCounter
from preprocessors.targets import nesting

_TARGETS = (tv_tensors.BoundingBoxes, tv_tensors.KeyPoints, tv_tensors.Mask)


class Structure(NamedTuple):
    leaves: list[Any]
    spec: Any
    place: int  # of the image
    has_targets: bool

    @classmethod
    def of(cls, sample: Any) -> "Structure | None":
        """None unless v2 would take exactly one leaf for an image, and the others for targets of its own or labels."""
        leaves, spec = pytree.tree_flatten(sample)
        images = [i for i, leaf in enumerate(leaves) if isinstance(leaf, (*nesting.PICTURES, np.ndarray))]
        wrapped = [i for i, leaf in enumerate(leaves) if isinstance(leaf, tv_tensors.TVTensor) and i not in images]
        if not images:
            images = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor) and i not in wrapped][:1]
        if len(images) != 1 or isinstance(leaves[images[0]], np.ndarray):
            return None
        if not all(type(leaves[i]) in _TARGETS and leaves[i].is_cpu for i in wrapped):
            return None
        return cls(leaves, spec, images[0], bool(wrapped))

    @property
    def image(self) -> Any:
        return self.leaves[self.place]

    def around(self, image: Any, leaves: list[Any] | None = None) -> Any:
        leaves = list(leaves or self.leaves)
        leaves[self.place] = image
        return pytree.tree_unflatten(leaves, self.spec)


class WithTargets:
    """Built-in steps on a sample with targets, as a batch of one. They leave an image of this `kind`."""

    def __init__(self, transforms: list[Any], kind: Kind) -> None:
        self._transforms, self._kind = transforms, kind

    def __call__(self, structure: Structure, rows: RowCounter) -> Any:
        pipeline, sample = self._pipeline, structure.around(structure.image)
        named = nesting.leaves(sample)
        if named.get(nesting.image_name(named) or "") is not structure.image:
            raise ValueError("A Pipeline would take another value for the image.")
        pipeline.rows = rows
        leaves = pytree.tree_leaves(pipeline([sample]))
        if len(leaves) != len(structure.leaves):
            raise ValueError("The sample has a container that torchvision does not look into.")
        image = leaves[structure.place].as_subclass(torch.Tensor)
        return structure.around(hand_over(image, self._kind), leaves)

    @functools.cached_property
    def _pipeline(self) -> Pipeline:
        return Pipeline(v2.Compose(self._transforms), threads=1)
