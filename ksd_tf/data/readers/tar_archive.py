"""A tar archive of image files, or a directory of them, such as WebDataset's shards."""

import io
import lzma
import posixpath
import tarfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from compression.zstd import ZstdError
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NoReturn

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data import limits
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.image_files import load_image_files
from ksd_tf.data.labels import format_names
from ksd_tf.data.listing import (
    Entry,
    Spool,
    get_file_cache_key,
    has_image_suffix,
    list_directory,
    normalize_member_name,
    open_spool,
    select_archive_entries,
)
from ksd_tf.data.readers import READERS
from ksd_tf.errors import DataError

READ_ERRORS = (tarfile.TarError, EOFError, OSError, zlib.error, lzma.LZMAError, ZstdError)
MAX_LINK_DEPTH = 8


def read_tar(path: Path, config: LoadConfig) -> ImageDataset:
    """Read a tar file as the directory that it holds. In a directory, each is a subdirectory."""
    with open_spool() as spool:
        entries: list[Entry] = []
        for file in list_directory(path) if path.is_dir() else []:
            if file.name.lower().endswith(READERS["tar"].suffixes):
                members = _list_members(Path(file.location), spool)
                entries += (entry._replace(name=f"{file.name}/{entry.name}") for entry in members)
            elif not has_image_suffix(file.name):
                entries.append(file)
        entries = entries if path.is_dir() else _list_members(path, spool)
        if not config.image_key:
            _require_one_image_per_sample(path, entries)
        return load_image_files(path, entries, config)


def _list_members(path: Path, spool: Spool) -> list[Entry]:
    try:
        members = dict(_iterate_members(path, spool))
    except READ_ERRORS as error:
        reason = str(error).splitlines()[0].rstrip(":") if str(error) else type(error).__name__
        raise DataError(f"{path} is corrupt, incomplete or not a tar file: {reason}.") from None

    def resolve_link(name: str) -> Entry | None:
        target = members[name]
        for _ in range(MAX_LINK_DEPTH):
            target = members.get(target, "") if isinstance(target, str) else target
        if isinstance(target, Entry):
            return target if target.name == name else target._replace(name=name)
        return Entry(name, "", _reject_link, None) if has_image_suffix(name) else None

    return select_archive_entries(filter(None, map(resolve_link, members)))


def _iterate_members(path: Path, spool: Spool) -> Iterator[tuple[str, Entry | str]]:
    """Yield each file's name with its entry, and each link's name with its target's name."""
    stored_bytes, expanded_bytes, cache_key = path.stat().st_size, 0, get_file_cache_key(path)

    def open_range(location: tuple[int, int]) -> IO[bytes]:
        with open(path, "rb", buffering=0) as file:
            file.seek(location[0])
            return io.BytesIO(file.read(location[1]))

    with ExitStack() as stack:
        file = stack.enter_context(path.open("rb"))
        archive: Any = stack.enter_context(tarfile.open(fileobj=file))
        is_compressed, open_spooled = archive.fileobj is not file, spool.open
        while member := archive.next():
            archive.members.clear()  # it would keep every header
            name = normalize_member_name(member.name)
            limits.require_member_size(path, name, member.size)
            expanded_bytes += member.size + limits.BYTES_PER_ENTRY
            limits.require_bounded_expansion(path, expanded_bytes, stored_bytes)
            if member.issym() or member.islnk():
                directory = posixpath.dirname(name) if member.issym() else ""
                target = posixpath.normpath(posixpath.join(directory, member.linkname))
                yield name, "" if target.startswith("/") else normalize_member_name(target)
            elif member.isfile() and (is_compressed or member.issparse()):
                location = spool.append(archive.extractfile(member).read())
                yield name, Entry(name, cache_key, open_spooled, location)
            elif member.isfile():
                yield name, Entry(name, cache_key, open_range, (member.offset_data, member.size))
        # `tarfile` takes a truncated or corrupt header for the end of the archive.
        if is_compressed:
            while block := archive.fileobj.read(2**20):  # the end of the stream has its checksum
                expanded_bytes += len(block)
                limits.require_bounded_expansion(path, expanded_bytes, stored_bytes)
        else:
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end-of-archive marker")


def _reject_link(_: None) -> NoReturn:
    raise DataError("it links to a file outside the archive, which is not followed")


def _require_one_image_per_sample(path: Path, entries: Sequence[Entry]) -> None:
    """Reject WebDataset samples such as `1.jpg` with `1.mask.png`, which mix kinds of image."""
    names = [entry.name.rpartition("/") for entry in entries if has_image_suffix(entry.name)]
    counts = Counter(name.partition(".")[2] for _, _, name in names)
    sample_count = len({(directory, name.partition(".")[0]) for directory, _, name in names})
    if len(counts) > 1 and sample_count > 1 and set(counts.values()) == {sample_count}:
        choices = format_names(f"'*.{suffix}'" for suffix in counts)
        raise DataError(f"{path} has several images a sample. Choose --image-key from {choices}.")
