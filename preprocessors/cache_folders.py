"""Where tvprep keeps files between runs."""

import contextlib
import os
import tempfile
from pathlib import Path


def cache_root() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("TVPREP_CACHE_DIR") or f"{home}/tvprep"))


def cache_folders(name: str, mode: int) -> list[Path]:
    """The usual folder and, where that is read-only or another user's, then a temporary one to write to."""
    folders = [cache_root() / name]
    with contextlib.suppress(OSError):
        folders[0].mkdir(mode=mode, parents=True, exist_ok=True)
    if not os.access(folders[0], os.W_OK):
        with contextlib.suppress(OSError):
            own = Path(tempfile.gettempdir(), f"tvprep-{os.getuid()}")
            own.mkdir(mode=0o700, exist_ok=True)
            if own.lstat().st_uid == os.getuid():  # Kernels are code, so another user's folder is not used.
                (own / name).mkdir(exist_ok=True)
                folders.append(own / name)
    return folders
