"""The registry of dataset file formats. Each built-in reader is one module of this package."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ksd_tf.config.registry import LazyCallable, Registry
from ksd_tf.errors import SettingsError


@dataclass(frozen=True)
class ReaderSpec:
    """A registered format. The fields are the arguments of `register_reader`."""

    read: LazyCallable
    suffixes: tuple[str, ...]
    reads_shards: bool


READERS: Registry[ReaderSpec] = Registry("reader")


def register_reader(
    name: str, read: LazyCallable, suffixes: str | Iterable[str], *, reads_shards: bool = False
) -> None:
    """Make files of a format usable wherever a command takes a dataset.

    Args:
        name: The format's name.
        read: Called as `read(path, config)`, with a `Path` and the `LoadConfig`. It returns
            `images`, `(images, labels)`, or a dict of named arrays as in an .npz file. Their layout
            and range are detected, and they are resized, as for that file. An array can be any
            object with `shape`, `dtype` and slicing. It can instead return a complete
            `ImageDataset`.
        suffixes: The file name endings that select this reader, such as ".mat".
        reads_shards: Whether `path` can also be a directory of such files.

    Raises:
        SettingsError: If `name` is built in, or another reader has one of `suffixes`.
    """
    suffixes = [suffixes] if isinstance(suffixes, str) else suffixes
    suffixes = tuple("." + suffix.lower().lstrip(".") for suffix in suffixes)
    for other_name, other in READERS.items():
        if other_name != name and (shared := set(suffixes) & set(other.suffixes)):
            raise SettingsError(f"The reader {other_name!r} already reads {min(shared)} files.")
    READERS.register(name, ReaderSpec(read, suffixes, reads_shards))


def find_reader(path: str | Path) -> ReaderSpec | None:
    """Return the reader with the longest suffix that ends `path`, if any."""
    name = str(path).lower()
    matches = {
        len(suffix): spec
        for spec in READERS.values()
        for suffix in spec.suffixes
        if name.endswith(suffix)
    }
    return matches[max(matches)] if matches else None


def _register_builtins() -> None:
    tar_suffixes = [".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst"]
    register_reader("directory", f"{__name__}.directory:read_directory", [])
    register_reader("zip", f"{__name__}.zip_archive:read_zip", ".zip")
    register_reader("tar", f"{__name__}.tar_archive:read_tar", tar_suffixes, reads_shards=True)
    register_reader("parquet", f"{__name__}.parquet:read_parquet", ".parquet", reads_shards=True)
    register_reader("tiff", f"{__name__}.tiff_stack:read_tiff_stack", [".tif", ".tiff"])
    register_reader("npy", f"{__name__}.npy:read_npy", ".npy")
    register_reader("npz", f"{__name__}.npz:read_npz", ".npz")
    register_reader("hdf5", f"{__name__}.hdf5:read_hdf5", [".h5", ".hdf5", ".hdf", ".he5"])
    READERS.mark_builtin()


_register_builtins()
