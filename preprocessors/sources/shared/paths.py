"""Find the files that a manifest lists, and report all that are missing at once."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from pyarrow import fs

from preprocessors import files
from preprocessors.errors import SKIP_HINT
from preprocessors.sources.shared.loose_names import fit_names

_REQUESTS = 16  # at once, to an object store
_NAMED = 20  # missing files in one message


def parent_of(path: str | os.PathLike[str]) -> str:
    """The folder that holds a file or folder, as an absolute path or a URI."""
    if not files.is_uri(path := files.absolute(path)):
        return os.path.dirname(path)
    base, mark, options = path.partition("?")
    return base.rstrip("/").rpartition("/")[0] + mark + options


def tidy(name: str) -> str:
    """A listed name with forward slashes."""
    return name if files.is_uri(name) else name.replace("\\", "/").removeprefix("./")


def join(folder: str, name: str) -> str:
    """A name that is an absolute path or a URI leads there, within the caller's file system if that can hold it."""
    if name.startswith("/") or files.is_uri(name):
        return files.beside(folder, name)
    if not files.is_uri(folder):
        return f"{folder.rstrip('/')}/{name}"
    name = posixpath.normpath(name)  # Object stores know no "..".
    while name.startswith("../"):
        folder, name = parent_of(folder), name[3:]
    return files.join_uri(folder, name)


def find_files(folder: str, names: Sequence[str]) -> tuple[list[str], list[int]]:
    """The path of each name, and the positions of those that are missing. A name that fits one file is that file."""
    paths = [join(folder, name) for name in names]
    missing = absent(paths)
    for form in ("NFC", "NFD"):  # Copying to or from macOS changes how a name's accents are encoded.
        accented = [i for i in missing if not names[i].isascii()]
        respelled = [join(folder, unicodedata.normalize(form, names[i])) for i in accented]
        still = set(absent(respelled))
        found = {i: path for k, (i, path) in enumerate(zip(accented, respelled, strict=True)) if k not in still}
        for i, path in found.items():
            paths[i] = path
        missing = [i for i in missing if i not in found]
    if loose := dict.fromkeys(names[i] for i in missing if names[i] and not files.is_uri(names[i])):
        gone, prefix = set(missing), f"{folder.rstrip('/')}/"
        fitted = fit_names(folder, loose, {name.removeprefix(prefix) for i, name in enumerate(names) if i not in gone})
        for i in missing:
            paths[i] = join(folder, fitted.get(names[i], names[i]))
        missing = [i for i in missing if names[i] not in fitted]
    return paths, missing


def refuse_missing(
    missing: list[int], count: int, cite: Callable[[int], str], where: str, remedy: str, on_error: str
) -> None:
    """When skipping, a missing file is left to become a bad row, unless every file is missing."""
    if missing and (on_error != "skip" or len(missing) == count):
        more = f" and {len(missing) - _NAMED:,} more" if len(missing) > _NAMED else ""
        raise FileNotFoundError(
            f"{len(missing):,} of the {count:,} files in {where} are missing: "
            f"{', '.join(map(cite, missing[:_NAMED]))}{more}. {remedy}{f' {SKIP_HINT}' * (len(missing) < count)}"
        )


def absent(paths: Sequence[str]) -> list[int]:
    """The positions of those that are no files."""
    gone, by_folder = [], defaultdict(list)
    for i, path in enumerate(paths):
        if files.is_web(path):  # It cannot be listed, so reading it will tell.
            continue
        if files.is_uri(path):
            base, _, options = path.partition("?")
            by_folder[base.rpartition("/")[0], options].append(i)
        elif not os.path.isfile(path):
            gone.append(i)

    def absent_among(positions: list[int]) -> list[int]:
        present = set(_files_beside(paths[positions[0]]))
        return [i for i in positions if files.locate(paths[i])[1] not in present]

    with ThreadPoolExecutor(_REQUESTS) as pool:
        return sorted(gone + [i for some in pool.map(absent_among, by_folder.values()) for i in some])


def _files_beside(uri: str) -> Iterator[str]:
    """One request lists a thousand files."""
    system, inner = files.locate(uri)
    selector = fs.FileSelector(posixpath.dirname(inner), allow_not_found=True)
    return (info.path for info in files.retrying(system.get_file_info)(selector) if info.is_file)
