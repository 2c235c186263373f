"""Refuse to take a folder's subfolders for classes where they could as well be something else."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from preprocessors.sources.shared.classes import some
from preprocessors.sources.shared.walking import Tree

# Flat splits, and masks under names of their own, are laid out just as classes are. These only ever raise a question.
_PART = re.compile(
    r"(train(ing|val)?|val(id|idation)?|test(ing)?"
    r"|(jpeg)?images?|imgs?|photos|masks?|labels?|annotations?|gt)[-_ 0-9]*",
    re.IGNORECASE,
)


def refuse_doubtful_classes(tree: Tree, loose: Sequence[str], root: str) -> None:
    """`loose` are the images in the root itself."""
    classes = sorted({top(folder) for folder in tree})
    if loose:
        raise ValueError(
            f"{root} has images both in subfolders ({some(classes)}) and beside them ({some(loose)}), which would "
            "have no class. Move them, or list the subfolders in classes= to leave those beside them out."
        )
    if cause := _splits(tree, classes) or _pairs(tree) or _parts(classes):
        raise ValueError(
            f"The subfolders of {root} may not be classes: {cause}. Pass the one that holds the classes or the "
            f"images; masks go in a CSV manifest. If {some(classes)} really are the classes, list them in classes=."
        )


def top(folder: str) -> str:
    return folder.partition("/")[0]


def _splits(tree: Tree, classes: list[str]) -> str | None:
    """Whether the next level down would make classes too, as in train/cat and val/cat."""
    parents = defaultdict(set)
    for folder, images in tree.items():
        if images and "/" in folder:
            parents[folder.split("/")[1]].add(top(folder))
    if len(parents) < 2:  # as in Tiny ImageNet, where each class keeps its images in a folder "images"
        return None
    if len(classes) == 1 and not tree.get(classes[0]):
        return f"the only one, {classes[0]!r}, holds the folders {some(list(parents))}"
    for name in sorted(parents):
        if len(parents[name]) > 1:
            return f"{some(list(parents[name]))} each hold a folder {name!r}, as splits do"
    return None


def _pairs(tree: Tree) -> str | None:
    """Whether two hold the same names in different formats. Classes share names too, by counting from 0.jpg."""
    stems, suffixes = defaultdict(set), defaultdict(set)
    for folder, images in tree.items():
        below = folder.partition("/")[2]
        for name in images:
            stem, _, suffix = name.rpartition(".")
            stems[top(folder)].add(posixpath.join(below, stem) if below else stem)
            suffixes[top(folder)].add(suffix.lower())
    first: dict[frozenset[str], str] = {}
    for name in sorted(stems):
        other = first.setdefault(frozenset(stems[name]), name)
        if len(stems[name]) > 1 and suffixes[name].isdisjoint(suffixes[other]):
            return f"{other!r} and {name!r} hold the same names in different formats, as images and their masks do"
    return None


def _parts(classes: list[str]) -> str | None:
    parts = [name for name in classes if _PART.fullmatch(name)]
    return f"{some(parts)} could be splits, or images and their annotations" if len(parts) > 1 else None
