"""A zip archive of image files, which is read in place."""

import io
import threading
import zipfile
import zlib
from pathlib import Path
from typing import IO

from ksd_tf.config.preprocessing import LoadConfig
from ksd_tf.data import limits
from ksd_tf.data.image_dataset import ImageDataset
from ksd_tf.data.image_files import load_image_files
from ksd_tf.data.listing import (
    Entry,
    has_image_suffix,
    normalize_member_name,
    select_archive_entries,
)
from ksd_tf.errors import DataError

MAX_BUFFERED_BYTES = 2**24  # for members that are not named as images


def read_zip(path: Path, config: LoadConfig) -> ImageDataset:
    """Read the zip archive `path` as the directory that it holds."""
    with open_zip(path) as archive:
        lock = threading.Lock()  # `ZipFile.open` counts references without one

        def open_member(member: zipfile.ZipInfo) -> IO[bytes]:
            with lock:
                file = archive.open(member)
            if member.file_size > MAX_BUFFERED_BYTES and not has_image_suffix(member.filename):
                return file
            try:  # decoders seek backward, which would decompress the member again
                return io.BytesIO(file.read())
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise OSError(f"it is corrupt ({error})") from None
            finally:
                with lock:
                    file.close()

        members = [member for member in archive.infolist() if not member.is_dir()]
        for member in members:
            limits.require_member_size(path, member.filename, member.file_size)
        entries = select_archive_entries(
            Entry(normalize_member_name(m.filename), f"{m.CRC} {m.file_size}", open_member, m)
            for m in members
        )
        try:
            return load_image_files(path, entries, config)
        except (zipfile.BadZipFile, zlib.error) as error:
            raise DataError(f"{path} is corrupt: {error}") from None


def open_zip(path: Path) -> zipfile.ZipFile:
    """Open a zip archive, after checking its expansion."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError:
        raise DataError(f"{path} is corrupt, incomplete or not a {path.suffix} file.") from None
    try:
        expanded_bytes = sum(member.file_size for member in archive.infolist())
        limits.require_bounded_expansion(path, expanded_bytes, path.stat().st_size)
        if any(member.flag_bits & 1 for member in archive.infolist()):
            raise DataError(f"{path} is encrypted. Extract it first.")
    except DataError:
        archive.close()
        raise
    return archive
