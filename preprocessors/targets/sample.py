"""One row's targets, and the structure that they came in."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from preprocessors import codecs
from preprocessors.errors import BadImage
from preprocessors.ops.base import Kind
from preprocessors.ops.cleanup import Sanitize
from preprocessors.ops.convert import Purify
from preprocessors.ops.scaling import ONE, scaled_size
from preprocessors.targets import nesting
from preprocessors.targets.base import Move, Plain, Size, Target
from preprocessors.targets.declarations import implied_by
from preprocessors.targets.rasters import PendingRaster, Raster
from preprocessors.targets.specs import Context, TargetSpec

Links = dict[str, Sequence[str]]  # for boxes or points, the other targets that have an entry for each of them


class Sample:
    """A nested sample, whose classes say what its targets are.

    `targets` has each leaf by name, with None in place of the image. `followers` are those that move with it.
    """

    def __init__(self, structure: Any, image: str | None, targets: dict[str, Target]) -> None:
        self.structure, self.image, self.targets = structure, image, targets
        self.followers = {name: target for name, target in targets.items() if target.kind is not object}
        self.size: Size = 0, 0  # of the image, as it is now
        self.grid = 1  # how many of its pixels make one of the coarsest target's
        self.kind = Kind.IMAGE  # of the image
        self.pure = False  # whether results are to be plain tensors
        self.staying: dict[str, None] = {}  # declared not to follow, which still holds after user code

    @classmethod
    def of(
        cls, structure: Any, image: str | None, decoding: codecs.Decoding, declared: Mapping[str, TargetSpec | None]
    ) -> "Sample":
        """The classes of its leaves say what they are, unless they are `declared`, with None for those that stay."""
        targets: dict[str, Target] = {}
        for name, leaf in nesting.leaves(structure).items():
            if name == image or not (spec := declared.get(name, implied_by(leaf))):
                targets[name] = Plain(None if name == image else leaf)
                continue
            with in_column(name):
                cell = np.array(leaf)[None] if nesting.is_palette(leaf) else leaf  # as tv_tensors.Mask makes it
                targets[name] = spec.read(name, cell, Context(decoding, None, {}))
        sample = cls(structure, image, targets)
        sample.staying = {name: None for name, spec in declared.items() if spec is None}
        return sample

    def fit(self, size: Size) -> None:
        """Tell the targets the size of their image, once, before any step."""
        for name, target in self.followers.items():
            with in_column(name):
                target.fit(size)
                target.find_scale(size)
        self.check_sizes(size, self.followers)
        self.grid = math.lcm(*(target.scale.denominator for target in self.followers.values()))
        self.size = size

    def check_sizes(self, size: Size, names: Iterable[str]) -> None:
        """Only for targets that have not moved since they were assigned."""
        for name in names:
            target = self.targets[name]
            if (stated := target.stated_size) and tuple(stated) != scaled_size(size, target.scale):
                sizes = "is for an image of {}×{}, and the image is {}×{}".format(*stated, *size)
                raise BadImage(f"The column {name!r} {sizes}. Make them agree.")

    def assign(self, values: Mapping[str, Any]) -> None:
        """Take what a hook or rule made of some targets."""
        self._take(values)
        self.check_sizes(self.size, values)

    def _take(self, values: Mapping[str, Any]) -> None:
        for name in sorted(values, key=self.followers.__contains__):  # flags come before their points
            with in_column(name):
                self.targets[name].assign(values[name])

    def returned(self, structure: Any, decoding: codecs.Decoding) -> tuple[Any, "Sample"]:
        """The image and the sample in what a step that ran as written has returned."""
        named = nesting.leaves(structure) if nesting.is_sample(structure) else {}
        image = self.image if self.image in named else nesting.image_name(named)
        if image is None:
            raise TypeError("It must return a sample, as it received one.")
        return named[image], Sample.of(structure, image, decoding, self.staying)

    def results(self) -> dict[str, Any]:
        """The values as the caller gets them in the end. No op may be pending."""
        values = {}
        for name, target in self.targets.items():
            with in_column(name):
                value = target.result(self.size)
            is_wrapped = self.pure and isinstance(value, tv_tensors.TVTensor)
            values[name] = value.as_subclass(torch.Tensor) if is_wrapped else value
        return values

    def resize(self, new_size: Size) -> None:
        for name, target in self.followers.items():
            with in_column(name):
                target.resize(self.size, new_size)
        self.size = new_size

    def built(self, image: Any, values: dict[str, Any]) -> Any:
        """The structure, around these values."""
        values = values | {self.image: image} if self.image else values
        return values if self.structure is None else nesting.rebuilt(self.structure, iter(values.values()))

    def rasters(self, row: int) -> list[PendingRaster]:
        return [
            PendingRaster(row, name, each, self.size)
            for name, each in self.followers.items()
            if isinstance(each, Raster)
        ]

    def first(self, kind: type | None) -> str | None:
        return next((name for name, target in self.followers.items() if target.kind is kind), None)

    def follow(self, move: Move) -> None:
        if isinstance(move.op, Sanitize):
            return self._sanitize(move.op)
        self.pure |= isinstance(move.op, Purify)
        for name, target in self.followers.items():
            with contextlib.nullcontext() if target.scale is ONE else in_column(name):
                target.follow(move)

    def linked_names(self, leader: str, sanitizers: Sequence[Sanitize]) -> set[str]:
        """`leader`, and the targets that have an entry for each of its own."""
        links = {name: linked for op in sanitizers for name, linked in self._links(op).items()}
        linked = self._linked_to(leader, self._checked(links))
        return {name for name, target in self.targets.items() if target in linked}

    def _sanitize(self, op: Sanitize) -> None:
        """Drop the instances that a leading target finds invalid, from all that is linked to it."""
        links = self._checked(self._links(op))
        leaders = [name for name in links if self.targets[name].kind is op.needs]
        led = {name for leader in leaders for name in links[leader]}
        for leader in leaders:
            if leader not in led and not (valid := self.targets[leader].valid(op, self.size)).all():
                for target in self._linked_to(leader, links):
                    target.keep(valid)

    def _links(self, op: Sanitize) -> Links:
        """As in torchvision, the first of its kind leads the labels, and others of its kind that are as many."""
        if (leader := self.first(op.needs)) is None:
            return {}
        count, labels = self.targets[leader].count(), op.find_labels(self.structure)
        named = nesting.leaves(self.structure)
        several = isinstance(labels, list | tuple) and not any(leaf is labels for leaf in named.values())
        wanted = {id(each) for each in (labels if several else [labels]) if each is not None}
        names = [name for name, leaf in named.items() if id(leaf) in wanted]
        names += [name for name, other in self.followers.items() if other.kind is op.needs and other.count() == count]
        return {leader: [name for name in names if name not in (leader, self.image)]}

    def _per_box(self, target: Target, boxes: int | None) -> bool:
        """Whether it is a mask for each of this many boxes."""
        return target.count() == boxes if target.instances is None else target.instances

    def _checked(self, links: Links) -> Links:
        """`links`, with the instance masks beside the first boxes. Raises for a target with too few or many entries."""
        masks: list[str] = []
        if boxes := next((name for name in links if self.targets[name].kind is tv_tensors.BoundingBoxes), None):
            count, linked = self.targets[boxes].count(), {name for names in links.values() for name in names}
            masks = [name for name, each in self.followers.items() if name not in linked and self._per_box(each, count)]
            links = links | {boxes: [*links[boxes], *masks]}
        for leader, names in links.items():
            count = self.targets[leader].count()
            for name in names:
                if (own := self.targets[name].count()) != count:
                    found = "a single value" if own is None else f"{own} entries"
                    remedy = "declare Mask(instances=False)" if name in masks else f"set labels= for {leader!r}"
                    raise BadImage(
                        f"The column {name!r} has {found} for the {count} in {leader!r}. Give one for each. "
                        f"If it is not meant to have that, {remedy} in targets=."
                    )
        return links

    def _linked_to(self, leader: str, links: Links) -> set[Target]:
        """`leader` and all that is linked to it, directly or not and in either direction, with the points' flags."""
        names = {leader}
        for _ in links:
            for owner, linked in links.items():
                if owner in names or names.intersection(linked):
                    names.update((owner, *linked))
        targets = {self.targets[name] for name in names}
        return targets | {target.flags for target in targets if target.flags}


@contextlib.contextmanager
def in_column(column: str) -> Iterator[None]:
    """Name the column in any BadImage."""
    try:
        yield
    except BadImage as error:
        raise BadImage(f"The column {column!r} cannot be used: {error}") from None
