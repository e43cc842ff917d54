"""A cache of decoded images: an append-only file of pixels, and an index of its rows."""

import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from ksd_tf.data.image_dataset import get_chunk_size
from ksd_tf.data.intensity import IntensityRange
from ksd_tf.image_grid import convert_channels

SCHEMA = """
CREATE TABLE IF NOT EXISTS store (file_name TEXT, channels INTEGER, row_count INTEGER);
CREATE TABLE IF NOT EXISTS files (key TEXT PRIMARY KEY, row, image_count, width, height, window);
CREATE TABLE IF NOT EXISTS ranges (key TEXT PRIMARY KEY, low, high, inner_low, inner_high, float);
"""


class CachedFile(NamedTuple):
    """The consecutive rows that hold one file's images."""

    row: int
    image_count: int
    width: int  # before resizing
    height: int
    window: str | None  # the intensity window that was applied


class DecodedImageCache:
    """Pixels reach the disk before the index names them, so an interruption loses one commit.

    Rows have as many channels as any image has needed so far. A pixel file is never modified
    below its indexed length, because a running process may have mapped it.
    """

    def __init__(self, stem: Path, index: sqlite3.Connection, height: int, width: int) -> None:
        self._stem, self._index, self._size = stem, index, (height, width)
        index.executescript(SCHEMA)
        self._file_name, self._channels, self._row_count = self._create_name(), 1, 0
        if stored := index.execute("SELECT * FROM store").fetchone():
            self._file_name, self._channels, self._row_count = stored
        self.files = {key: CachedFile(*row) for key, *row in index.execute("SELECT * FROM files")}
        self.ranges = {
            key: IntensityRange._make(np.array(row, np.float64).tolist())  # SQLite has no NaN
            for key, *row in index.execute("SELECT * FROM ranges")
        }
        self._pending_images: list[np.ndarray] = []
        self._pending_files: dict[str, CachedFile] = {}
        self._pending_ranges: dict[str, IntensityRange] = {}
        self._chunk_size = get_chunk_size((height, width, 3))

    def prepare(self, current_keys: Collection[str]) -> None:
        """Start again if pixels are missing or mostly stale, and drop any that are not indexed."""
        self._path.touch()
        indexed_bytes = self._row_count * self._size[0] * self._size[1] * self._channels
        current_rows = sum(self.files[key].image_count for key in self.files.keys() & current_keys)
        if self._path.stat().st_size < indexed_bytes or 2 * current_rows < self._row_count:
            self._index.execute("DELETE FROM files")
            self._index.execute("DELETE FROM ranges")
            self.files, self.ranges = {}, {}
            self._file_name, self._channels, self._row_count = self._create_name(), 1, 0
            self.commit()
        elif self._path.stat().st_size > indexed_bytes:
            os.truncate(self._path, indexed_bytes)
        self.remove_unused_files()

    def add_images(
        self, key: str, images: Iterable[np.ndarray], size: tuple[int, int], window: str | None
    ) -> None:
        """Append a file's resized images. If `images` raises, the file is not indexed."""
        first_row = self._row_count + len(self._pending_images)
        for image in images:
            if len(self._pending_images) >= self._chunk_size:
                self.commit()
            self._pending_images.append(image)
        count = self._row_count + len(self._pending_images) - first_row
        self.files[key] = self._pending_files[key] = CachedFile(first_row, count, *size, window)

    def add_range(self, key: str, intensity_range: IntensityRange) -> None:
        """Record the sample range of a file that is not 8-bit."""
        self.ranges[key] = self._pending_ranges[key] = intensity_range

    def commit(self) -> None:
        """Write the pending pixels, and then the index."""
        images, self._pending_images = self._pending_images, []
        files, self._pending_files = self._pending_files, {}
        ranges, self._pending_ranges = self._pending_ranges, {}
        channels = max([self._channels, *(image.shape[-1] for image in images)])
        chunks: Iterable[np.ndarray] = images
        if channels > self._channels:
            chunks = [*self._slice_store(), *images]
            self._file_name, self._channels = self._create_name(), channels
        with self._path.open("ab", buffering=2**20) as file:
            file.writelines(convert_channels(chunk, channels).tobytes() for chunk in chunks)
            file.flush()
            os.fsync(file.fileno())
        self._row_count += len(images)
        with self._index as index:
            index.execute("DELETE FROM store")
            store = (self._file_name, self._channels, self._row_count)
            index.execute("INSERT INTO store VALUES (?, ?, ?)", store)
            for table, rows in (("files", files), ("ranges", ranges)):
                statement = f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?, ?, ?, ?)"
                index.executemany(statement, ((key, *row) for key, row in rows.items()))

    def map_store(self) -> np.ndarray:
        """Return the committed rows as uint8 (N, H, W, C). There must be at least one."""
        shape = (self._row_count, *self._size, self._channels)
        return np.memmap(self._path, np.uint8, "r", shape=shape)

    def remove_unused_files(self) -> None:
        for path in self._stem.parent.glob(f"{self._stem.name}.*.pixels"):
            if path != self._path:
                try:
                    path.unlink()
                except PermissionError:  # Windows, while another process has it mapped
                    continue

    @property
    def _path(self) -> Path:
        return self._stem.with_name(self._file_name)

    def _create_name(self) -> str:
        return f"{self._stem.name}.{os.urandom(4).hex()}.pixels"

    def _slice_store(self) -> list[np.ndarray]:
        starts = range(0, self._row_count, self._chunk_size)
        store = self.map_store() if starts else np.empty(0)
        return [store[start : start + self._chunk_size] for start in starts]


@contextmanager
def open_image_cache(
    stem: Path, height: int, width: int, current_keys: Collection[str]
) -> Iterator[DecodedImageCache]:
    """Lock and open the cache whose files start with `stem`.

    Args:
        stem: A path without a suffix.
        height: Of the cached images.
        width: Of the cached images.
        current_keys: The keys of the dataset's files. Rows of other keys are stale.
    """
    with FileLock(f"{stem}.lock"), closing(sqlite3.connect(f"{stem}.index")) as index:
        cache = DecodedImageCache(stem, index, height, width)
        cache.prepare(current_keys)
        yield cache
        cache.remove_unused_files()
