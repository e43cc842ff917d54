"""Read the images to project, in the user's order and in the shape of the run's images."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ksd_tf.data.datasets import read_images
from ksd_tf.data.listing import has_image_suffix
from ksd_tf.errors import DataError
from ksd_tf.inference.array_files import MAX_ARRAY_BYTES, read_array_file
from ksd_tf.outputs import is_output_directory
from ksd_tf.progress import track
from ksd_tf.runs.run import Run

type ImageSource = str | Path | np.ndarray


class Targets(NamedTuple):
    """uint8 images (N, H, W, C), and for each its file name, with an index in a stack."""

    images: np.ndarray
    names: list[str]


def read_targets(sources: Sequence[ImageSource], run: Run) -> Targets:
    """Read image files, directories of them, .npy and .npz files, and arrays."""
    named_sources = [item for source in sources for item in _expand_source(source)]
    max_count = MAX_ARRAY_BYTES // int(np.prod(run.image_spec))
    stacks: list[np.ndarray] = []
    names: list[str] = []
    for index, (name, source) in enumerate(track(named_sources, len(named_sources), "Reading")):
        if len(names) + len(named_sources) - index <= max_count:
            if isinstance(source, Path) and source.suffix.lower() in (".npy", ".npz"):
                source = read_array_file(source, "images")["images"]
            stacks.append(read_images(source, run.preprocessing, run.image_spec))
            count = len(stacks[-1])
            names += [name] if count == 1 else [f"{name}[{row}]" for row in range(count)]
        if len(stacks) <= index or len(names) > max_count:
            raise DataError(f"At most {max_count:,} images of this size can be projected at once.")
    return Targets(np.concat(stacks), names)


def _expand_source(source: ImageSource) -> Iterator[tuple[str, Path | np.ndarray]]:
    if not isinstance(source, str | Path):
        yield "array", np.asarray(source)
    elif (path := Path(source).expanduser()).is_dir():
        names = sorted(_list_image_files(path))
        if not names:
            raise DataError(f"{path} contains no image files.")
        yield from ((name.as_posix(), path / name) for name in names)
    elif path.is_file():
        yield path.name, path
    else:
        raise DataError(f"No such file or directory: {source}")


def _list_image_files(root: Path) -> Iterator[Path]:
    """Yield paths relative to `root`, skipping hidden files and the outputs of other commands."""
    for directory, subdirectories, file_names in root.walk():
        subdirectories[:] = [
            name
            for name in subdirectories
            if not (name.startswith(".") or is_output_directory(directory / name))
        ]
        for name in file_names:
            if has_image_suffix(name) and not name.startswith("."):
                yield (directory / name).relative_to(root)
