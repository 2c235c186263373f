"""The folder of a packed dataset, local or remote."""

import contextlib
import errno
import os
import uuid
from collections.abc import Callable

import pyarrow as pa
from pyarrow import fs

from preprocessors import files

TEMPORARY = ".tmp-"
MOST_MANIFEST_BYTES = 256 << 20  # over a million shards


class Directory:
    """Files by name. It holds only a path, so it survives pickling and forking."""

    def __init__(self, path: str | os.PathLike[str], filesystem: files.FileSystem = None) -> None:
        path = files.mount(path, filesystem)
        system, self.inner = files.locate(path)
        self.remote = not isinstance(system, fs.LocalFileSystem)
        self.path = files.absolute(path)

    def __str__(self) -> str:
        return files.shown(self.path)

    @property
    def system(self) -> fs.FileSystem:
        return files.locate(self.path)[0]

    @property
    @files.retrying
    def is_file(self) -> bool:
        """Whether the path names a file by mistake."""
        return self.system.get_file_info(self.inner).is_file

    @files.retrying
    def has(self, name: str) -> bool:
        return self.system.get_file_info(f"{self.inner}/{name}").is_file

    @files.retrying
    def sizes(self) -> dict[str, int | None]:
        """Everything directly in the folder, with None for the size of a subfolder."""
        selector = fs.FileSelector(self.inner, allow_not_found=True)
        return {info.base_name: info.size for info in self.system.get_file_info(selector)}

    @files.retrying
    def open(self, name: str) -> pa.NativeFile:
        """A local file is mapped: its buffers stay valid after it is closed, and hold no file descriptor."""
        path = f"{self.inner}/{name}"
        return self.system.open_input_file(path) if self.remote else pa.memory_map(path)

    @files.retrying
    def read(self, name: str) -> bytes:
        """A manifest or a receipt, whole."""
        with self.system.open_input_file(f"{self.inner}/{name}") as file:
            self.check_manifest_size(name, file.size())
            return file.read()

    def check_manifest_size(self, name: str, size: int) -> None:
        if size > MOST_MANIFEST_BYTES:
            raise OSError(
                errno.EFBIG,
                f"{self}/{name} takes {size:,} bytes, and the limit for a manifest is {MOST_MANIFEST_BYTES:,}. "
                "Pack the dataset in fewer, larger shards.",
            )

    def write(self, name: str, fill: Callable[[pa.NativeFile], object]) -> int:
        """Create or replace a file with what `fill` writes, wholly or not at all. Returns its size."""
        try:
            return self._upload(name, fill) if self.remote else self._write_local(name, fill)
        except OSError as error:
            raise self._cannot_write(name, error) from error

    @files.retrying
    def _upload(self, name: str, fill: Callable[[pa.NativeFile], object]) -> int:
        # An object appears when its stream is closed, even by an exception. So there is only one write.
        memory = pa.BufferOutputStream()
        fill(memory)
        first = name if files.is_object_store(self.system) else f"{TEMPORARY}{uuid.uuid4().hex}"
        with self.system.open_output_stream(f"{self.inner}/{first}", compression=None) as stream:
            size = stream.write(memory.getvalue())
        if first != name:
            self.system.move(f"{self.inner}/{first}", f"{self.inner}/{name}")
        return size

    def _write_local(self, name: str, fill: Callable[[pa.NativeFile], object]) -> int:
        temporary = f"{self.inner}/{TEMPORARY}{uuid.uuid4().hex}"
        try:
            with pa.OSFile(temporary, "w") as file:
                fill(file)
                size = file.tell()
            _sync(temporary)
            os.replace(temporary, f"{self.inner}/{name}")
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.remove(temporary)
        # Without this, a power cut could keep a later rename and lose this one.
        with contextlib.suppress(OSError):  # not every file system can
            _sync(self.inner)
        return size

    @files.retrying
    def copy(self, name: str, target: str, keep: bool = True) -> None:
        """It fails if `name` is gone by the time that the store gets to it. Without `keep`, it is one step."""
        system = self.system
        try:
            transfer = system.copy_file if keep or files.is_object_store(system) else system.move
            transfer(f"{self.inner}/{name}", f"{self.inner}/{target}")
        except OSError as error:
            raise self._cannot_write(target, error) from error

    def _cannot_write(self, name: str, error: OSError) -> OSError:
        remedy = "Make room or restore access, then pack again: finished shards are kept."
        return OSError(error.errno, f"Cannot write {name} in {self} ({error}). {remedy}")

    @files.retrying
    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.system.delete_file(f"{self.inner}/{name}")


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
