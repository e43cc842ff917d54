"""Decoding of many image files into the cache, for every reader whose images are encoded."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data import decode, limits, preprocessing, version_1
from ksd_tf.data.arrays import create_dataset
from ksd_tf.data.file_labels import find_file_labels
from ksd_tf.data.file_layout import inspect_files
from ksd_tf.data.image_cache import DecodedImageCache, open_image_cache
from ksd_tf.data.image_dataset import ImageDataset, get_chunk_size
from ksd_tf.data.intensity import IntensityRange, merge_ranges, resolve_window
from ksd_tf.data.labels import LabelFields, read_labels
from ksd_tf.data.listing import Entry, has_image_suffix
from ksd_tf.data.preprocessing import ImageProbe, Resizer
from ksd_tf.data.source_image import SourceImage
from ksd_tf.data.splits import SplitSelection
from ksd_tf.errors import DataError
from ksd_tf.files import compute_short_hash, get_cache_directory
from ksd_tf.progress import iterate_slices

log = logging.getLogger(__name__)
FILES_PER_CHUNK, MAX_THREADS, MAX_NAMES_SHOWN = 256, 16, 10
MAX_PAGES_IN_MEMORY = 16  # a longer stack is streamed into the cache
# A faster decode is mostly Python, and threads would only contend for the GIL.
MIN_THREADED_SECONDS = 3e-4


@dataclass(slots=True)
class _Failure:
    reason: str | None  # None for a file that is not an image and is not named as one


@dataclass(slots=True)
class _DecodedFile:
    images: list[np.ndarray] | None  # None for a long stack
    size: tuple[int, int]


def load_image_files(path: Path, entries: Sequence[Entry], config: LoadConfig) -> ImageDataset:
    """Load a dataset from all the files of a directory or archive at `path`."""
    if config.data_version == 1:
        return decode_entries(
            path, entries, config, lambda names: version_1.find_labels(names, entries)
        )
    layout = inspect_files(entries, config, path)

    def find_labels(names: Sequence[str]) -> LabelFields:
        return read_labels(config, partial(find_file_labels, names, layout, config))

    return decode_entries(path, layout.candidates, config, find_labels, layout.selection)


def decode_entries(
    path: Path,
    entries: Sequence[Entry],
    config: LoadConfig,
    find_labels: Callable[[Sequence[str]], LabelFields],
    selection: SplitSelection | None = None,
) -> ImageDataset:
    """Decode those of `entries` that the cache lacks.

    Args:
        path: The dataset, which identifies its cache.
        entries: The files to decode. Those that are not images are ignored.
        config: How to decode them.
        find_labels: Returns one label for each of the names of the files that were decoded.
        selection: The splits that `entries` belong to.

    Raises:
        DataError: If there is no image, or most are unreadable.
    """
    selection = selection or SplitSelection((), ())
    config = config.update(split=selection.setting)
    keys = [f"{entry.name} {entry.cache_key}" for entry in entries]
    with decode.configure_decoders():
        if preprocessing.needs_probes(config):
            config = preprocessing.resolve_geometry(config, _probe_entries(entries))
        resizer = Resizer.from_config(config)
        identity = [str(path.resolve()), repr(resizer), config.split, config.image_key]
        stem = get_cache_directory("images") / compute_short_hash([*identity, config.data_version])
        with open_image_cache(stem, resizer.height, resizer.width, keys) as cache:
            new_count = sum(key not in cache.files for key in keys)
            limits.require_disk_space(stem.parent, new_count * resizer.height * resizer.width)
            # The first pass decodes 8-bit files, and only measures the others.
            new = [
                i for i, key in enumerate(keys) if not (key in cache.files or key in cache.ranges)
            ]
            decoder = _Decoder(resizer, config.data_version)
            skipped = _fill_cache(cache, decoder, entries, keys, new)
            deep = [index for index, key in enumerate(keys) if key in cache.ranges]
            config = resolve_window(config, [cache.ranges[keys[index]] for index in deep], path)
            for key in (keys[index] for index in deep if keys[index] in cache.files):
                if cache.files[key].window != config.intensity_window:
                    del cache.files[key]
            new = [index for index in deep if keys[index] not in cache.files]
            decoder = _Decoder(resizer, config.data_version, config.intensity_range)
            skipped |= _fill_cache(cache, decoder, entries, keys, new, config.intensity_window)
            decoded = [index for index, key in enumerate(keys) if key in cache.files]
            _report_skipped_files(path, len(decoded), skipped)
            table = np.array([cache.files[keys[index]][:4] for index in decoded])
            store = cache.map_store()
    del cache, keys
    first_rows, counts, sizes = table[:, 0], table[:, 1], table[:, 2:]
    rows = np.repeat(first_rows - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    fields = find_labels([entries[index].name for index in decoded])
    if "labels" in fields:
        fields["labels"] = np.repeat(fields["labels"], counts)
    fields |= preprocessing.describe_geometry(resizer, sizes)
    return create_dataset(
        store, rows, config, skipped=skipped, unused_splits=selection.unused, **fields
    )


def decode_file(entry: Entry, config: LoadConfig) -> list[np.ndarray]:
    """Return a file's images, resized unless they have the resolution, without using the cache.

    Raises:
        DataError: If the file cannot be read.
    """
    resizer = Resizer.from_config(config)

    def read_file(entry: Entry) -> list[np.ndarray]:
        pages = list(_Decoder(resizer, config.data_version).iterate_pages(entry))
        ranges = [page.measure_intensity() for page in pages if page.is_deep]
        window = resolve_window(config, ranges, "it").intensity_range
        return [
            resizer.for_size(*page.size).resize(page.convert_to_uint8(window)) for page in pages
        ]

    with decode.configure_decoders():
        result = _attempt(read_file, entry)
    if isinstance(result, _Failure):
        raise DataError(f"Cannot read {entry.name}: {result.reason or 'it is not an image'}.")
    return result


@dataclass(frozen=True)
class _Decoder:
    resizer: Resizer
    data_version: int
    window: tuple[float, float] | None = None

    def iterate_pages(self, entry: Entry) -> Iterator[SourceImage]:
        decode_images = version_1.decode_images if self.data_version == 1 else decode.decode_images
        with entry.open() as file:
            yield from decode_images(file, decode.get_draft_size(self.resizer))

    def resize(self, page: SourceImage) -> np.ndarray:
        return self.resizer.resize(page.convert_to_uint8(self.window))

    def read_file(self, entry: Entry) -> _DecodedFile | IntensityRange:
        """Return the resized images, or the range of samples that need a window and have none."""
        pages, images, size = self.iterate_pages(entry), [], (0, 0)
        for index, page in enumerate(pages):
            if page.is_deep and not self.window:
                deep_pages = (other for other in chain([page], pages) if other.is_deep)
                return merge_ranges(other.measure_intensity() for other in deep_pages)
            size = page.size
            if index < MAX_PAGES_IN_MEMORY:
                images.append(self.resize(page))
            elif self.window:
                return _DecodedFile(None, size)
        if not images:
            raise DataError("it has no pages")
        return _DecodedFile(images if index < MAX_PAGES_IN_MEMORY else None, size)


def _fill_cache(
    cache: DecodedImageCache,
    decoder: _Decoder,
    entries: Sequence[Entry],
    keys: Sequence[str],
    indices: Sequence[int],
    window: str | None = None,
) -> dict[str, str]:
    """Decode the entries at `indices`. Return the reason for each image that failed."""
    skipped: dict[str, str] = {}
    if not indices:
        return skipped
    thread_count = min(os.process_cpu_count() or 1, MAX_THREADS)
    shape = (decoder.resizer.height, decoder.resizer.width)
    chunk_size = min(FILES_PER_CHUNK, max(get_chunk_size(shape), 2 * thread_count))

    def read_file(index: int) -> tuple[Any, float]:
        start = time.perf_counter()
        return _attempt(decoder.read_file, entries[index]), time.perf_counter() - start

    with ThreadPoolExecutor(thread_count) as pool:
        for part in iterate_slices(len(indices), chunk_size, "Decoding"):
            # One file of each chunk is timed alone, because waiting for the GIL is not work.
            first, *others = indices[part]
            results = [read_file(first)]
            uses_threads = thread_count > 1 and results[0][1] > MIN_THREADED_SECONDS
            results += (pool.map if uses_threads else map)(read_file, others)
            for index, (result, _) in zip(indices[part], results, strict=True):
                if isinstance(result, IntensityRange):
                    cache.add_range(keys[index], result)
                elif isinstance(result, _DecodedFile):
                    images = result.images or _stream_pages(decoder, entries[index])
                    try:
                        cache.add_images(keys[index], images, result.size, window)
                    except DataError as error:
                        skipped[entries[index].name] = str(error)
                elif result.reason:
                    skipped[entries[index].name] = result.reason
    cache.commit()
    return skipped


def _stream_pages(decoder: _Decoder, entry: Entry) -> Iterator[np.ndarray]:
    try:
        yield from map(decoder.resize, decoder.iterate_pages(entry))
    except Exception as error:
        raise DataError(_describe_error(error)) from None


def _attempt[T](read: Callable[[Entry], T], entry: Entry) -> T | _Failure:
    try:
        return read(entry)
    except UnidentifiedImageError as error:
        is_empty = isinstance(error, decode.EmptyFileError)
        reason = "it is empty" if is_empty else "it is corrupt, or not an image"
        return _Failure(reason if has_image_suffix(entry.name) else None)
    except Exception as error:  # decoders raise many types for corrupt files
        return _Failure(_describe_error(error))


def _describe_error(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return limits.describe_pixel_limit()
    message = getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)
    return message.rstrip(".")


def _probe_entries(entries: Sequence[Entry]) -> list[ImageProbe]:
    def probe_entry(entry: Entry) -> ImageProbe:
        with entry.open() as file:
            if not file.read(4).startswith(decode.TIFF_SIGNATURES):
                width, height = decode.open_image(file).size
                if max(width, height) > preprocessing.MAX_PIXEL_ART_SIZE:
                    return ImageProbe(width, height)
            file.seek(0)
            (page,) = islice(decode.decode_images(file), 1)
        if page.is_deep:
            return ImageProbe(*page.size)
        return preprocessing.probe_image(np.atleast_3d(np.asarray(page.convert_to_uint8(None))))

    candidates = [entry for entry in entries if has_image_suffix(entry.name)] or entries
    indices = preprocessing.select_probe_indices(len(candidates))
    results = (_attempt(probe_entry, candidates[index]) for index in indices)
    return [result for result in results if isinstance(result, ImageProbe)]


def _report_skipped_files(path: Path, decoded_count: int, skipped: dict[str, str]) -> None:
    reasons = [f"{name}: {reason}" for name, reason in islice(skipped.items(), MAX_NAMES_SHOWN)]
    if len(skipped) > decoded_count:
        raise DataError(
            f"{len(skipped)} of the {len(skipped) + decoded_count} images in {path} cannot be "
            f"read, such as {'; '.join(reasons[:3])}."
        )
    if not decoded_count:
        raise DataError(f"{path} holds no images in a known format ({', '.join(decode.FORMATS)}).")
    if skipped:
        footer = ["(`ksd-tf data` lists them all)"] if len(skipped) > MAX_NAMES_SHOWN else []
        log.warning("\n  ".join([f"Skipped {len(skipped)} unreadable files:", *reasons, *footer]))
