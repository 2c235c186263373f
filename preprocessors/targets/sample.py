"""One row's targets, and the structure that they came in."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from preprocessors import codecs
from preprocessors.errors import BadImage
from preprocessors.ops.base import Kind
from preprocessors.ops.cleanup import Sanitize
from preprocessors.targets import nesting
from preprocessors.targets.base import Move, Plain, Size, Target
from preprocessors.targets.boxes import BoxSet
from preprocessors.targets.declarations import Mask
from preprocessors.targets.points import PointSet
from preprocessors.targets.rasters import PairedImage, PendingRaster, Planes, Raster
from preprocessors.targets.rules import CustomTarget, is_custom

_MASK = Mask()


class Sample:
    """A nested sample, whose classes say what its targets are. The image's own place among them holds None."""

    def __init__(self, structure: Any, image: str | None, targets: dict[str, Target]) -> None:
        self.structure, self.image, self.targets = structure, image, targets
        self.followers = {name: target for name, target in targets.items() if type(target) is not Plain}
        self.size: Size = 0, 0  # of the image, as it is now
        self.kind = Kind.IMAGE  # of the image
        self.pure = False  # whether results are to be plain tensors

    @classmethod
    def of(
        cls,
        structure: Any,
        named: Mapping[str, Any],
        image: str | None,
        decoding: codecs.Decoding,
        twins: Collection[str] = (),
    ) -> "Sample":
        """`named` are the structure's leaves. `twins` are further images, though their class does not say so."""
        targets: dict[str, Target] = {}
        for name, leaf in named.items():
            with in_column(name):
                targets[name] = (
                    Plain(None) if name == image else PairedImage(leaf) if name in twins else recognised(leaf, decoding)
                )
        return cls(structure, image, targets)

    def fit(self, size: Size) -> None:
        """The targets are those of an image of this size."""
        for name, target in self.followers.items():
            with in_column(name):
                target.fit(size)
        self.check_sizes(size, self.followers)
        self.size = size

    def check_sizes(self, size: Size, names: Iterable[str]) -> None:
        """Of targets that have not moved since they were assigned."""
        for name in names:
            if (stated := self.targets[name].stated_size) and tuple(stated) != size:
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
        return named[image], Sample.of(structure, named, image, decoding)

    def values(self, final: bool = False) -> dict[str, Any]:
        """As user code gets them on the way, unless they are `final`. No raster may owe anything."""
        values = {}
        for name, target in self.targets.items():
            try:
                values[name] = target.result(self.size) if final else target.value(self.size)
            except BadImage as error:
                raise _named(name, error) from None
        return values

    def results(self) -> dict[str, Any]:
        """As the caller gets them in the end."""
        values = self.values(final=True)
        return {name: _pure(value) for name, value in values.items()} if self.pure else values

    def built(self, image: Any, values: dict[str, Any]) -> Any:
        """The structure, around these values."""
        return nesting.rebuilt(self.structure, iter((values | {self.image: image} if self.image else values).values()))

    def rasters(self, row: int) -> list[PendingRaster]:
        return [
            PendingRaster(row, name, each, self.size)
            for name, each in self.followers.items()
            if isinstance(each, Raster)
        ]

    def first(self, kind: type | None) -> str | None:
        return next((name for name, target in self.followers.items() if target.kind is kind), None)

    def instances(self, kind: type, find_labels: Callable[[Any], Any]) -> dict[str, Sequence[str]]:
        """The targets that a Sanitize step for this kind judges, each with those that go with it."""
        leader = self.first(kind)
        assert leader is not None
        count, labels = self.targets[leader].count(), find_labels(self.structure)
        named = nesting.leaves(self.structure)
        several = isinstance(labels, list | tuple) and not any(leaf is labels for leaf in named.values())
        wanted = {id(each) for each in (labels if several else [labels]) if each is not None}
        names = [name for name, leaf in named.items() if id(leaf) in wanted and name not in (leader, self.image)]
        self.check_counts(leader, names)
        kinds = (kind, tv_tensors.Mask) if kind is tv_tensors.BoundingBoxes else (kind,)
        names += [name for name, other in self.followers.items() if other.kind in kinds and other.count() == count]
        return {leader: [name for name in dict.fromkeys(names) if name != leader]}

    def check_counts(self, leader: str, names: Iterable[str]) -> None:
        count = self.targets[leader].count()
        for name in names:
            if (own := self.targets[name].count()) != count:
                found = "a single value" if own is None else f"{own} entries"
                raise BadImage(f"The column {name!r} has {found} for the {count} in {leader!r}. Give one for each.")


def recognised(leaf: Any, decoding: codecs.Decoding) -> Target:
    """The target that a value's class makes it."""
    if is_custom(type(leaf)):
        return CustomTarget(leaf)
    if isinstance(leaf, tv_tensors.BoundingBoxes):
        return BoxSet(leaf)
    if isinstance(leaf, tv_tensors.KeyPoints):
        return PointSet(leaf)
    if isinstance(leaf, tv_tensors.Mask):
        return Planes(leaf, _MASK, decoding)
    if nesting.is_palette(leaf):
        return Planes(np.array(leaf)[None], _MASK, decoding)
    return PairedImage(leaf) if isinstance(leaf, nesting.PICTURES) else Plain(leaf)


def sanitize(op: Sanitize, groups: Sequence[tuple[Sample, str, Sequence[str]]]) -> None:
    """Each group is a sample, its target to judge, and those that go with it. Groups may share all their targets."""
    verdicts: dict[frozenset[Target], np.ndarray] = {}
    for judged, alike in in_batches((group, group[0].targets[group[1]]) for group in groups):
        found = judged[0].valid(judged, op, np.array([sample.size for sample, _, _ in alike]))
        for (sample, leader, names), valid in zip(alike, found, strict=True):
            members = frozenset(sample.targets[name] for name in (leader, *names))
            verdicts[members] = verdicts[members] & valid if members in verdicts else valid
    for members, valid in verdicts.items():
        for target in () if valid.all() else members:
            target.keep(valid)


def follow(samples: Sequence[Sample], move: Move) -> None:
    """Take the targets of each sample through its row of `move`."""
    for targets, rows in in_batches(
        (row, target) for row, each in enumerate(samples) for target in each.followers.values()
    ):
        targets[0].follow(targets, move.take(np.array(rows)))


def in_batches(pairs: Iterable[tuple[Any, Target]]) -> Iterable[tuple[list[Any], list[Any]]]:
    """Targets that are alike, each with the tag that it came with."""
    batches: dict[Hashable, tuple[list[Target], list[Any]]] = defaultdict(lambda: ([], []))
    for tag, target in pairs:
        targets, tags = batches[target.batch_key]
        targets.append(target)
        tags.append(tag)
    return batches.values()


@contextlib.contextmanager
def in_column(column: str) -> Iterator[None]:
    try:
        yield
    except BadImage as error:
        raise _named(column, error) from None


def _named(column: str, error: BadImage) -> BadImage:
    return BadImage(f"The column {column!r} cannot be used: {error}")


def _pure(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if isinstance(value, tv_tensors.TVTensor) else value
