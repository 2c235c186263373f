"""Give a Dataset's tasks what it takes to reach the driver's files."""

from typing import Any

from ray.data import Dataset

from preprocessors import files

_paths: dict[str, str] = {}
_folders: dict[str, None] = {}


def send(dataset: Dataset, path: str | None = None, listed: str | None = None) -> Dataset:
    """Its tasks get the mount of `path`, and learn that the folder `listed` must be there.

    That goes by the Dataset's context, which reaches every later stage and outlives `materialize`. A union has only
    its first member's context, so each context sends all that any was given.
    """
    _receive([files.mount(path)] if path else [], [listed] if listed else [])
    dataset.context.set_config("tvprep.mounts", _Everything())
    return dataset


class _Everything:
    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (list(_paths.values()), list(_folders))

    def __deepcopy__(self, memo: Any) -> "_Everything":
        return self


def _receive(paths: list[str], folders: list[str]) -> _Everything:
    """Unpickling the paths has mounted them."""
    _paths.update(zip(paths, paths, strict=True))
    for folder in folders:
        _folders[folder] = None
        files.expect_folder(folder)
    return _Everything()
