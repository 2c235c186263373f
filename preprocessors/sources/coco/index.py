"""The images of a COCO file, each with its annotations and its file, and the numbers of its categories."""

import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import unquote, urlsplit

from preprocessors import files
from preprocessors.errors import SKIP_HINT
from preprocessors.sources.shared.classes import LARGEST_LABEL, by_number, renumbering, some
from preprocessors.sources.shared.paths import find_files, refuse_missing, tidy

Entry = Mapping[str, Any]
Id = int | str

# LVIS: categories known to be absent from an image, and those of which only some instances are marked.
CATEGORY_LISTS = "neg_category_ids", "not_exhaustive_category_ids"
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")


def load(path: str | os.PathLike[str]) -> Any:
    try:
        return json.loads(files.read_file(path))  # which knows byte-order marks
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{files.shown(path)} is not valid JSON: {error}. Correct it, or export it again.") from error


def to_id(value: Any) -> Id:
    """7, 7.0 and "7" are one id. "007" is another."""
    text = str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return int(text) if _WHOLE.fullmatch(text) else text


class CocoIndex:
    """`images` are in the file's order, and `annotations` has a list for each of them."""

    def __init__(self, document: Any, name: str, on_error: str) -> None:
        self.name = name
        if not isinstance(document, Mapping) or not document.get("images"):
            raise ValueError(f"{name} lists no 'images'. Pass a file of COCO annotations, not one of results.")
        self.images = self._entries(document, "images", "id")
        self.file_names = [self._file_name(number, image) for number, image in enumerate(self.images)]
        self.categories = self._by_id(self._entries(document, "categories", "id"), "categories")
        self.ids = list(self._by_id(self.images, "images"))
        by_image: dict[Id, list[Entry]] = {image: [] for image in self.ids}
        orphans: list[Entry] = []
        for annotation in self._entries(document, "annotations", "image_id", "category_id"):
            by_image.get(to_id(annotation["image_id"]), orphans).append(annotation)
        self.annotations = list(by_image.values())
        if orphans:
            ids = some(list({str(annotation["image_id"]) for annotation in orphans}))
            problem = f"{len(orphans):,} annotations in {name} are of images that it does not list: {ids}."
            if on_error != "skip":
                raise ValueError(f"{problem} Add the images, or remove the annotations. {SKIP_HINT}")
            warnings.warn(f"{problem} They are left out.", stacklevel=2)

    def _entries(self, document: Entry, section: str, *keys: str) -> list[Entry]:
        entries = document.get(section) or []
        if not isinstance(entries, list):
            raise ValueError(f"The {section!r} of {self.name} are not a list. Export the file in COCO's format.")
        for number, entry in enumerate(entries):
            for key in keys:
                if not isinstance(entry, Mapping) or not isinstance(entry.get(key), str | int | float):
                    raise ValueError(
                        f"Entry {number} of the {section!r} in {self.name} has no {key!r}. Add it. "
                        "Only files of object instances or keypoints can be packed, not captions or panoptic ones."
                    )
        return entries

    def _file_name(self, number: int, image: Entry) -> str:
        if isinstance(name := image.get("file_name"), str | int):
            return tidy(str(name))
        if isinstance(url := image.get("coco_url"), str):  # LVIS has only this. Its path is that of the local file.
            return unquote(urlsplit(url).path).lstrip("/")
        raise ValueError(f"Entry {number} of the 'images' in {self.name} has no 'file_name'. Add it.")

    def _by_id(self, entries: list[Entry], section: str) -> dict[Id, Entry]:
        found: dict[Id, Entry] = {}
        for entry in entries:
            if found.setdefault(to_id(entry["id"]), entry) is not entry:
                raise ValueError(f"Two of the {section!r} in {self.name} have the id {entry['id']!r}. Renumber one.")
        return found

    def every_annotation(self) -> Iterator[Entry]:
        return (annotation for own in self.annotations for annotation in own)

    def numbering(self, classes: Sequence[str] | None) -> tuple[dict[Id, int], list[str] | None]:
        """The label of each category id that is in use, and the name of each label."""
        used = {to_id(annotation["category_id"]) for annotation in self.every_annotation()}
        used.update(to_id(key) for image in self.images for field in CATEGORY_LISTS for key in listed_in(image, field))
        names = {key: str(category.get("name") or key).strip() for key, category in self.categories.items()}
        if names and (unknown := [str(key) for key in used if key not in names]):
            raise ValueError(f"{self.name} uses category ids that it does not list: {some(unknown)}. Add them.")
        if classes is not None:
            moved = renumbering({key: names.get(key, str(key)) for key in used}, classes, self.name)
            return {key: moved[key] if key in moved else int(key) for key in used}, list(classes)
        if odd := [key for key in (*used, *names) if isinstance(key, str) or not 0 <= key <= LARGEST_LABEL]:
            raise ValueError(
                f"{self.name} has the category id {odd[0]!r}, and labels are numbers from 0 to {LARGEST_LABEL:,}. "
                "List the categories' names in classes=, to number them in that order."
            )
        listed = by_number({0: "__background__"} | {int(key): name for key, name in names.items()}) if names else None
        return {key: int(key) for key in used}, listed

    def files(self, rows: Sequence[int], folder: str, on_error: str) -> tuple[list[str], list[str]]:
        """The names and paths of these images."""
        names = [self.file_names[row] for row in rows]
        paths, missing = find_files(folder, names)
        remedy = f"They were looked for in {files.shown(folder)}. Restore them, or set image_folder=."
        refuse_missing(missing, len(names), lambda i: repr(files.shown(names[i])), self.name, remedy, on_error)
        return list(map(files.shown, names)), paths


def listed_in(image: Entry, field: str) -> list[Any]:
    ids = image.get(field)
    return ids if isinstance(ids, list) else []
