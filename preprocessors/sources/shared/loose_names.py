"""Match the names in an export to files, where they lack a suffix or a folder, or have another machine's."""

import contextlib
import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from preprocessors import files
from preprocessors.sources.shared.classes import some
from preprocessors.sources.shared.walking import is_image_name, walk


def fit_names(folder: str, names: Collection[str], found: Collection[str]) -> dict[str, str]:
    """The one file below `folder` that each of `names` fits, if any. `found` are the list's other files.

    All are relative to the folder. Raises ValueError for a name that fits several files.
    """
    below: list[str] = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # They stay missing.
        below = [posixpath.join(inner, name) for inner, inside in walk(folder).items() for name in inside]
    in_place, elsewhere = _candidates(names, below)

    # A folder that repeats the names of files which are in place holds their masks, or another split. It must
    # not stand in for a file that is gone.
    listed = {*found, *(file for own in in_place.values() for file in own)}
    stems = set(map(_stem, listed))
    repeating = {posixpath.dirname(file) for file in below if file not in listed and _stem(file) in stems}

    fitted = {}
    for name in names:
        fits = in_place.get(name) or [f for f in elsewhere.get(name, ()) if posixpath.dirname(f) not in repeating]
        if len(fits) > 1:
            raise ValueError(
                f"The name {name!r} fits several files in {files.shown(folder)}: {some(fits)}. "
                "Write it in full, or set image_folder= to the folder that is meant."
            )
        if fits:
            fitted[name] = fits[0]
    claims = Counter([*found, *fitted.values()])  # cat/1.jpg and dog/1.jpg cannot both be 1.jpg
    return {name: file for name, file in fitted.items() if claims[file] == 1}


def _candidates(names: Collection[str], below: list[str]) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """The files with a name's own path, and those where one path is the end of the other."""
    whole, ends = defaultdict(list), defaultdict(list)
    for name in names:
        whole[key := _key(name)].append(name)
        for end in _ends(key):
            ends[end].append(name)
    in_place, elsewhere = defaultdict(list), defaultdict(list)
    for file in below:
        full = _key(file)
        for key in (full, posixpath.splitext(full)[0]) if is_image_name(file) else (full,):
            for name in whole.get(key, ()):
                in_place[name].append(file)
            for name in (*ends.get(key, ()), *(name for end in _ends(key) for name in whole.get(end, ()))):
                elsewhere[name].append(file)
    return in_place, elsewhere


def _key(path: str) -> str:
    return unicodedata.normalize("NFC", path).lower()


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def _ends(path: str) -> Iterator[str]:
    """b/c and c, for a/b/c."""
    while path := path.partition("/")[2]:
        yield path
