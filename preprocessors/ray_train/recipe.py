"""A preprocessor, cut where the images are first transformed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ray.data import Dataset, Preprocessor

from preprocessors.ray_data.chains import declared_columns, may_use, members_of, needs_fitting
from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor
from preprocessors.ray_data.stages import Stages

TRAIN = "train"


@dataclass(frozen=True)
class Recipe:
    before: list[Preprocessor]
    images: Stages | None  # of the first TorchVisionPreprocessor among the members
    after: list[Preprocessor]

    @classmethod
    def of(cls, preprocessor: Preprocessor | None) -> "Recipe":
        members = [] if preprocessor is None else members_of(preprocessor)
        for i, member in enumerate(members):
            if isinstance(member, TorchVisionPreprocessor):
                return cls(members[:i], member.stages, members[i + 1 :])
        return cls(members, None, [])

    @property
    def sources(self) -> list[str]:
        """The image columns that no result replaces. Batches leave them out."""
        if self.images is None:
            return []
        processor = self.images.processor
        return [name for name in dict.fromkeys(processor.columns.inputs) if name not in processor.image_outputs]

    def results(self, columns: list[str]) -> list[str]:
        """What the transform writes, for data with these columns: images, targets and parameters."""
        assert self.images is not None
        return [*self.images.processor.image_outputs, *self.images.processor.annotation_outputs(columns)]

    def readers_of_sources(self) -> list[Preprocessor]:
        return [member for member in self.after if not _columns(member).isdisjoint(self.sources)]

    def feeders_of_images(self) -> list[Preprocessor]:
        """The members that cannot wait until the images are transformed."""
        return [member for member in self.before if self.images and may_use(member, self.images.used_columns)]


def fit(preprocessor: Preprocessor, dataset: Dataset) -> None:
    """Fit each member that needs it, without decoding images for members that do not look at them."""
    members = members_of(preprocessor)
    for i, member in enumerate(members):
        if needs_fitting(member):
            member.fit(_seen_by(members[: i + 1], dataset))


def _seen_by(members: Sequence[Preprocessor], dataset: Dataset) -> Dataset:
    """`dataset` as the last of `members` receives it."""
    needed = [members[-1]]
    for member in reversed(members[:-1]):
        if not isinstance(member, TorchVisionPreprocessor) or any(may_use(later, _columns(member)) for later in needed):
            needed.append(member)
    for member in reversed(needed[1:]):
        dataset = member.transform(dataset)
    return dataset


def _columns(member: Any) -> set[str]:
    """Ours declares none while it skips rows, but uses the same."""
    if isinstance(member, TorchVisionPreprocessor):
        return member.stages.used_columns
    return declared_columns(member) or set()
