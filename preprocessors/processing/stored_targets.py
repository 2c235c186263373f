"""Reconcile `targets=` with the declarations that a dataset was packed with."""

from collections.abc import Collection
from typing import cast

from preprocessors.targets import Declaration, Schema, Targets, specs_of
from preprocessors.targets.specs import notes_of


def chosen(given: Targets | Collection[str] | None, stored: Targets) -> dict[str, Declaration]:
    """By default all that are stored. A list of names picks some of those."""
    if given is None:
        return dict(stored)
    if isinstance(given, list | tuple | set) and all(isinstance(name, str) for name in given):
        return _picked(given, stored)
    given, packed = cast(Targets, given), specs_of(stored)
    for name, spec in specs_of(given).items():
        if name in packed and not spec.can_read(packed[name]):
            raise ValueError(
                f"{name!r} was packed as {packed[name]}, and targets= declares {spec}. Declare it as it was packed; "
                "ConvertBoundingBoxFormat gives boxes another format."
            )
    return dict(given)


def check_frame(upright: bool, exif: bool | None) -> None:
    if upright and exif is False:
        raise ValueError("The targets were packed for the upright images. Leave out exif=False.")


def left_out(followed: Schema | None, stored: Targets, columns: Collection[str]) -> set[str]:
    """The stored columns that would no longer fit their image, or the boxes that are left."""
    if not stored:
        return set()
    stale = {column for name in stored for column in (name, *notes_of(name))}
    stale |= {spec.visibility for spec in specs_of(stored).values() if spec.visibility}
    if followed and followed.links:
        stale.update(Schema(stored, columns).labels)
    return stale.difference(followed.columns if followed else ())


def _picked(names: Collection[str], stored: Targets) -> dict[str, Declaration]:
    if missing := [name for name in names if name not in stored]:
        raise ValueError(
            f"The source has no target {missing[0]!r} of its own, only {list(stored)}. Pass a COCO file or a dict of "
            "folders that has it, or declare a column in a dict, such as targets={'mask': Mask()}."
        )
    return {
        name: spec.renamed(lambda column: column if column in names or column not in stored else None)
        for name, spec in specs_of(stored).items()
        if name in names
    }
