"""A folder of entries that processes share, and that can always be rebuilt. They hold code that will run."""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Iterator

from fusewright.files import MIB, cache_folder, write_atomically

FORMAT = 1
_LONGEST_WRITE = 600  # seconds
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


class DiskCache:
    def __init__(self, limit_mib: int) -> None:
        self.folder, self._limit = cache_folder() / "compiled", limit_mib * MIB

    def read(self, key: str) -> Iterator[bytes]:
        """The key's entries that are whole, and that only this user or root can have written."""
        paths = []
        with contextlib.suppress(OSError):
            paths = sorted(self.folder.glob(f"{key}.*")) if _is_private(self.folder.stat()) else []
        for path in paths:
            try:
                with path.open("rb") as file:
                    content = file.read() if _is_private(os.fstat(file.fileno())) else b""
            except OSError:  # another process has evicted it
                continue
            header, _, data = content.partition(b"\n")
            if header == _header(path.name, data):
                with contextlib.suppress(OSError):  # a read-only folder
                    os.utime(path)
                yield data

    def write(self, key: str, name: str, data: bytes) -> None:
        """Replaces the key's entry of this name. Raises `OSError`."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(self.folder.stat()):
            raise PermissionError(f"others can write to {self.folder}")
        path = self.folder / f"{key}.{name}"
        content = _header(path.name, data) + b"\n" + data
        if len(content) > self._limit:
            raise OSError(f"it needs {-(-len(content) // MIB)} MiB, more than compile_cache_mib")
        write_atomically(path, content, private=True)
        self._evict()

    def _evict(self) -> None:
        """The least recently used go first, and with them the drafts of writers that were killed."""
        files = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                if path.suffix != ".tmp" or status.st_mtime < time.time() - _LONGEST_WRITE:
                    files.append((status.st_mtime_ns, status.st_size, path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            if (total := total + size) > self._limit:
                path.unlink(missing_ok=True)


def _header(name: str, data: bytes) -> bytes:
    return f"fusewright {FORMAT} {name} {hashlib.sha256(data).hexdigest()}".encode()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & _OTHERS_WRITE
