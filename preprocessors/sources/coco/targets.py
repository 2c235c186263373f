"""Which columns a COCO file gives, and how they are declared.

Each image is a row of "image", "image_id" and "path", with "labels", "iscrowd" and "area" for its annotations; crowds
are kept. "boxes" (XYXY), "masks" and "keypoints" are there if any annotation has them, as are "ignore" and "extras".
The semantic "mask" comes only on request, with 0 for the background and 255 where instances overlap. Keypoints named
left and right make the flip pairs.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from preprocessors.sources.coco.index import CocoIndex, Entry
from preprocessors.targets import Boxes, KeyPoints, Mask

LINKED = ("labels", "iscrowd", "area")  # an entry for each annotation
IGNORE, EXTRAS = "ignore", "extras"  # the same, where any annotation has that flag, or keys that are not read
_KEYS = {"boxes": "bbox", "masks": "segmentation", "keypoints": "keypoints"}
_READ = {"id", "image_id", "category_id", "num_keypoints", "iscrowd", "area", IGNORE, *_KEYS.values()}
SEMANTIC = "mask"
_USUAL = {"boxes": Boxes("XYXY"), "masks": Mask(), "keypoints": KeyPoints(), SEMANTIC: Mask()}
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}
_SIDE = re.compile("left|right")


def declare(index: CocoIndex, asked: Mapping[str, Any] | Sequence[str] | None) -> dict[str, Any]:
    """`targets=` in full. By default, all that the file has."""
    if asked is None:
        asked = [name for name, key in _KEYS.items() if _has(index, key)]
    by_name = not isinstance(asked, Mapping)
    if not isinstance(asked, Mapping):
        if unknown := [name for name in asked if name not in _USUAL]:
            raise ValueError(
                f"A COCO file has no target {unknown[0]!r}. In targets=, list some of {list(_USUAL)}. "
                "Their labels come with them."
            )
        asked = {name: _USUAL[name] for name in asked}
    targets = {name: _completed(index, name, declared) for name, declared in asked.items()}
    if by_name and "keypoints" in targets:
        _refuse_unnamed_points(index)
    per_instance = [name for name, declared in targets.items() if not is_semantic(declared)]
    leader = min(per_instance, key=lambda name: not isinstance(targets[name], Boxes), default=None)
    if leader is not None and isinstance(targets[leader], Mask):
        leader = next((name for name in per_instance if isinstance(targets[name], KeyPoints)), None)
    if leader is not None:
        # Whatever was asked, a column that was not linked would fall out of step.
        targets[leader] = replace(
            targets[leader], labels=[*linked_columns(index), *(n for n in per_instance if n != leader)]
        )
    return targets


def linked_columns(index: CocoIndex) -> list[str]:
    keys = {key for annotation in index.every_annotation() for key in annotation}
    return [*LINKED, *[IGNORE] * (IGNORE in keys), *[EXTRAS] * bool(keys - _READ)]


def extras_of(annotation: Entry) -> dict[str, Any]:
    return {key: value for key, value in annotation.items() if key not in _READ}


def is_semantic(declared: Any) -> bool:
    return isinstance(declared, Mask) and not declared.instances


def _has(index: CocoIndex, key: str) -> bool:
    """Labelling tools write [] or [[]] for what was not drawn."""
    return any(annotation.get(key) not in (None, [], [[]]) for annotation in index.every_annotation())


def _completed(index: CocoIndex, name: str, declared: Any) -> Any:
    key = {Boxes: "bbox", Mask: "segmentation", KeyPoints: "keypoints"}.get(type(declared))
    if key is None or name in (*LINKED, IGNORE, EXTRAS, "image_id", "path") or getattr(declared, "visibility", None):
        raise ValueError(
            f"A COCO file cannot give {name}={declared!r}. Declare Boxes('XYXY'), Mask(), or KeyPoints() with their "
            f"visibility as a third number, under a name other than {[*LINKED, 'image_id', 'path']}."
        )
    if any(index.annotations) and not _has(index, key):
        raise ValueError(f"No annotation in {index.name} has a {key!r}. Leave {name!r} out of targets=.")
    if isinstance(declared, Boxes) and declared.format not in ("XYXY", "XYWH", "CXCYWH"):
        raise ValueError(f"COCO's boxes are not rotated. Declare {name!r} as XYXY, XYWH or CXCYWH.")
    if isinstance(declared, Mask) and declared.instances is None:
        return replace(declared, instances=name != SEMANTIC)
    if isinstance(declared, KeyPoints) and not declared.flip_pairs:
        return replace(declared, flip_pairs=_flip_pairs(index))
    return declared


def _refuse_unnamed_points(index: CocoIndex) -> None:
    named = [category.get("keypoints") for category in index.categories.values()]
    if not any(re.search(r"[^\W\d]", str(name)) for names in named if isinstance(names, list) for name in names):
        given = (annotation.get("keypoints") for annotation in index.every_annotation())
        if any(isinstance(points, list) and len(points) > 3 for points in given):
            raise ValueError(
                f"The keypoints of {index.name} have no names to say which swap places in a flip. Name them in their "
                "category, or pass targets={'keypoints': KeyPoints(flip_pairs=...)}, with no pairs if none do."
            )


def _flip_pairs(index: CocoIndex) -> list[tuple[int, int]]:
    named = (category.get("keypoints") for category in index.categories.values())
    found = [_mirrored(list(map(str, names)), index.name) for names in named if names and isinstance(names, list)]
    if any(pairs != found[0] for pairs in found):
        raise ValueError(
            f"The categories of {index.name} pair their left and right keypoints differently, so no flip suits all. "
            "In targets=, give KeyPoints(flip_pairs=...), or leave the keypoints out."
        )
    return found[0] if found else []


def _mirrored(names: list[str], where: str) -> list[tuple[int, int]]:
    """Pairs such as left_eye and right_eye, lefteye and righteye, LHip and RHip, or wrist-l and wrist-r."""
    places = {"".join(_words(name)): i for i, name in enumerate(names)}
    pairs = set()
    for i, name in enumerate(names):
        j = next((places[other] for other in _opposites(_words(name)) if places.get(other, i) != i), None)
        if j is not None:
            pairs.add((min(i, j), max(i, j)))
    paired = [i for pair in pairs for i in pair]
    lone = [name for i, name in enumerate(names) if i not in paired and _SIDE.search(name.lower())]
    is_one_sided = not pairs and len({side for name in lone for side in _SIDE.findall(name.lower())}) < 2
    if len(paired) > len(set(paired)) or (lone and not is_one_sided):
        raise ValueError(
            f"The keypoints {lone or names} of {where} do not pair off into left and right. "
            "Correct their names, or pass targets={'keypoints': KeyPoints(flip_pairs=...)}."
        )
    return sorted(pairs)


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[^\W\d_A-Z]+|[A-Z]+(?![a-z])|\d+", name)]


def _opposites(words: list[str]) -> list[str]:
    """How the other side could be spelled, the surest way first."""
    joined = "".join(words)
    return [
        "".join(_OTHER_SIDE.get(word, word) for word in words),
        _SIDE.sub(lambda side: _OTHER_SIDE[side[0]], joined),
        re.sub("^[lr]", lambda side: _OTHER_SIDE[side[0]], joined),
    ]
