"""The files of a directory or an archive, without hidden files, system files and our outputs."""

import io
import os
import tempfile
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from ksd_tf.files import get_cache_directory
from ksd_tf.outputs import MARKER_NAME, RUN_RECORD, is_output_directory

IGNORED_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}
# Camera raw files open as TIFF, but give only their thumbnail.
RAW_SUFFIXES = (".arw", ".cr2", ".dng", ".nef", ".pef", ".srw")
IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".bmp", ".gif", ".tif", ".tiff",
    ".avif", ".avifs", ".heic", ".heics", ".heif", ".heifs", ".hif",
)  # fmt: skip


class Entry(NamedTuple):
    """A file that can be opened from any thread."""

    name: str  # relative to the dataset, with forward slashes
    cache_key: str  # changes when the content does
    opener: Callable[[Any], IO[bytes]]  # shared by a dataset's entries, to keep them small
    location: Any  # the argument of `opener`

    def open(self) -> IO[bytes]:
        return self.opener(self.location)


class Spool:
    """A temporary file that gives random access to the members of a sequential format."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._lock, self._size = file, threading.Lock(), 0

    def append(self, content: bytes) -> tuple[int, int]:
        """Store `content` and return its (offset, size)."""
        with self._lock:
            if self._file.tell() != self._size:
                self._file.seek(self._size)
            offset = self._size
            self._size += self._file.write(content)
        return offset, len(content)

    def open(self, location: tuple[int, int]) -> IO[bytes]:
        with self._lock:
            self._file.seek(location[0])
            return io.BytesIO(self._file.read(location[1]))


@contextmanager
def open_spool() -> Iterator[Spool]:
    with tempfile.TemporaryFile(dir=get_cache_directory("scratch")) as file:
        yield Spool(file)


def list_directory(root: Path) -> list[Entry]:
    """Return the files below `root` in name order. An entry's `location` is its path."""
    entries = list(_walk_directory(root, is_output_directory))
    # `evaluate --fake samples` names a directory that holds nothing but outputs.
    entries = entries or list(_walk_directory(root, lambda path: False))
    return sorted(entries, key=lambda entry: entry.name)


def create_file_entry(path: Path) -> Entry:
    """Return the entry of a single file."""
    return Entry(path.name, get_file_cache_key(path), _open_file, path)


def select_archive_entries(entries: Iterable[Entry]) -> list[Entry]:
    """Return the entries that `list_directory` would give for the extracted archive."""
    # A later member replaces an earlier one of the same name.
    by_name = {entry.name: entry for entry in entries}
    output_directories = tuple(
        name.removesuffix(MARKER_NAME) for name in by_name if name.endswith(f"/{MARKER_NAME}")
    )
    names = sorted(name for name in by_name if not any(map(_is_ignored_name, name.split("/"))))
    inputs = [name for name in names if not name.startswith(output_directories)]
    return [by_name[name] for name in inputs or names]


def normalize_member_name(name: str) -> str:
    """Return an archive member's name with forward slashes and no leading `./` or `/`."""
    return _normalize_name(name).replace("\\", "/").removeprefix("./").lstrip("/")


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def get_file_cache_key(path: str | Path | os.DirEntry[str]) -> str:
    """Return a string that changes when the file's content does."""
    stat = os.stat(path)
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _walk_directory(root: Path, is_skipped: Callable[[str], bool]) -> Iterator[Entry]:
    visited, pending, resolved_root = set(), [(str(root), "")], root.resolve()
    # Links are followed after every real directory, so that a link cannot rename a class.
    links: list[tuple[str, str]] = []
    while pending or links:
        directory, prefix = pending.pop() if pending else links.pop()
        real_path = os.path.realpath(directory)
        is_excluded = prefix and (resolved_root.is_relative_to(real_path) or is_skipped(directory))
        if real_path in visited or is_excluded or _is_run_directory(directory):
            continue
        visited.add(real_path)
        with os.scandir(directory) as iterator:
            children = sorted(iterator, key=lambda child: child.name)
        for child in children:
            if _is_ignored_name(child.name):
                continue
            name, is_link = prefix + _normalize_name(child.name), child.is_symlink()
            if is_link and not os.path.exists(child):  # reported by name when it fails to open
                yield Entry(name, "", _open_file, child.path)
            elif child.is_dir():
                (links if is_link else pending).append((child.path, name + "/"))
            elif child.is_file():
                yield Entry(name, get_file_cache_key(child), _open_file, child.path)


def _open_file(path: str | Path) -> IO[bytes]:
    return open(path, "rb")


def _is_run_directory(path: str) -> bool:
    return os.path.exists(f"{path}/{RUN_RECORD}") and os.path.isdir(f"{path}/previews")


def _is_ignored_name(name: str) -> bool:
    is_hidden = name.startswith(".") and name not in (".", "..")
    return is_hidden or (lower := name.lower()) in IGNORED_NAMES or lower.endswith(RAW_SUFFIXES)


def _normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC, with undecodable bytes escaped."""
    if name.isascii():
        return name
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))
