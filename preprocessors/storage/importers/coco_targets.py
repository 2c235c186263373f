"""Which columns a COCO file gives, and how they are declared."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from preprocessors.storage.importers.coco_index import Index
from preprocessors.targets import Boxes, KeyPoints, Mask

LINKED = ("labels", "iscrowd", "area")  # an entry for each annotation
SEMANTIC = "mask"
_USUAL = {"boxes": Boxes("XYXY"), "masks": Mask(), "keypoints": KeyPoints(), SEMANTIC: Mask()}
_KEYS = {"boxes": "bbox", "masks": "segmentation", "keypoints": "keypoints"}
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def declare(index: Index, asked: Mapping[str, Any] | Sequence[str] | None) -> dict[str, Any]:
    """`targets=` in full. By default, all that the file has."""
    if asked is None:
        asked = [name for name, key in _KEYS.items() if _has(index, key)]
    if not isinstance(asked, Mapping):
        if unknown := [name for name in asked if name not in _USUAL]:
            raise ValueError(f"A COCO file has no target {unknown[0]!r}. In targets=, list some of {list(_USUAL)}.")
        asked = {name: _USUAL[name] for name in asked}
    targets = {name: _completed(index, name, declared) for name, declared in asked.items()}
    per_instance = [name for name, declared in targets.items() if not is_semantic(declared)]
    leader = min(per_instance, key=lambda name: not isinstance(targets[name], Boxes), default=None)
    if leader is not None and isinstance(targets[leader], Mask):
        leader = next((name for name in per_instance if isinstance(targets[name], KeyPoints)), None)
    if leader is not None:
        # Whatever was asked, a column that was not linked would fall out of step.
        targets[leader] = replace(targets[leader], labels=[*LINKED, *(n for n in per_instance if n != leader)])
    return targets


def is_semantic(declared: Any) -> bool:
    return isinstance(declared, Mask) and not declared.instances


def _has(index: Index, key: str) -> bool:
    """Labelling tools write [] or [[]] for what was not drawn."""
    return any(annotation.get(key) not in (None, [], [[]]) for annotation in index.every_annotation())


def _completed(index: Index, name: str, declared: Any) -> Any:
    key = {Boxes: "bbox", Mask: "segmentation", KeyPoints: "keypoints"}.get(type(declared))
    if key is None or name in (*LINKED, "image_id", "path") or getattr(declared, "visibility", None):
        raise ValueError(
            f"A COCO file cannot give {name}={declared!r}. It has Boxes, Mask and KeyPoints with their visibility "
            f"as a third number, beside the columns {[*LINKED, 'image_id', 'path']}."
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


def _flip_pairs(index: Index) -> list[tuple[int, int]]:
    found = [_mirrored(category["keypoints"]) for category in index.categories.values() if category.get("keypoints")]
    if any(pairs != found[0] for pairs in found):
        raise ValueError(
            f"The categories of {index.name} pair their left and right keypoints differently, so no flip suits all. "
            "In targets=, give KeyPoints(flip_pairs=...), or leave the keypoints out."
        )
    return found[0] if found else []


def _mirrored(names: Any) -> list[tuple[int, int]]:
    """Pairs such as left_eye and right_eye, LHip and RHip, or wrist-l and wrist-r."""
    spelled = [re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", str(name)) for name in names]
    words = [tuple(word.lower() for word in name) for name in spelled]
    places = {name: i for i, name in enumerate(words)}
    opposites = (places.get(tuple(_OTHER_SIDE.get(word, word) for word in name), -1) for name in words)
    return [(i, j) for i, j in enumerate(opposites) if i < j and words[i] != words[j]]
