"""Checks that keep a command's outputs from replacing its inputs or becoming training data."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from ksd_tf.errors import OutputError
from ksd_tf.files import TEMPORARY_SUFFIX, require_writable

type Inputs = Iterable[str | Path | None]

MARKER_NAME = ".ksd-tf-output"
LOCK_NAME = ".lock"
RUN_RECORD, STUDY_RECORD, EXPORT_RECORD = "run.json", "study.json", "assets.extra/ksd_tf.json"
# The keys that tell each record from another tool's file of the same name.
RECORD_KEYS = {
    RUN_RECORD: {"format_version", "settings", "data"},
    STUDY_RECORD: {"format_version", "identity"},
    EXPORT_RECORD: {"format_version", "weights"},
}
MAX_RECORD_BYTES = 10**8
# A directory dataset never reads these, so they may be written inside one.
NON_DATASET_SUFFIXES = {".npz", ".mp4"}
BOOKKEEPING_NAMES = {MARKER_NAME, LOCK_NAME, ".DS_Store", "Thumbs.db", "desktop.ini"}


def require_output_file(path: str | Path, inputs: Inputs) -> Path:
    """Check that writing the file `path` replaces no input and adds nothing to a dataset.

    Args:
        path: The file to create or replace.
        inputs: Files and directories that the command or its run reads. None, and names that are
            not existing paths, are ignored. Symbolic and hard links are followed.

    Returns:
        `path`, with `~` expanded.

    Raises:
        OutputError: If `path` is an input, is inside an input directory, or cannot be written.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        raise OutputError(f"Cannot write the file {path}: it is a directory.")
    require_writable(path.parent)
    for input_path in _select_existing_paths(inputs):
        if path.exists() and path.samefile(input_path):
            raise OutputError(
                f"Writing {path} would overwrite the input {input_path}. Choose another file."
            )
        if path.suffix.lower() not in NON_DATASET_SUFFIXES and _is_listed(path, input_path):
            raise OutputError(
                f"Writing {path} would change the input directory {input_path}. "
                "Choose a file outside it."
            )
    return path


def require_output_directory(path: str | Path, inputs: Inputs) -> Path:
    """Check that files written into the directory `path` leave every input as it is.

    A new or empty directory may be inside a dataset, because `create_output_directory` marks it.

    Args:
        path: The directory to write into.
        inputs: As for `require_output_file`.

    Returns:
        `path`, with `~` expanded.

    Raises:
        OutputError: If `path` is an input, holds part of an input directory, or cannot be written.
    """
    path = Path(path).expanduser()
    require_writable(path)
    if not path.exists():
        return path
    can_be_skipped = _holds_only_outputs(path)
    for input_path in _select_existing_paths(inputs):
        if path.samefile(input_path) or (not can_be_skipped and _is_listed(path, input_path)):
            raise OutputError(
                f"Writing into {path} would change the input directory {input_path}. "
                "Choose a new directory."
            )
    return path


def create_output_directory(path: Path, inputs: Inputs | None = None) -> None:
    """Create `path`, and mark it so that a dataset that contains it skips it.

    A directory that already holds other files is not marked, since that would hide them too.

    Args:
        path: A directory that has passed `require_output_directory`.
        inputs: If passed, `path` is marked only if it is inside one of these directories.
    """
    path.mkdir(parents=True, exist_ok=True)
    needs_marker = inputs is None or any(
        _is_listed(path, input_path) for input_path in _select_existing_paths(inputs)
    )
    if needs_marker and not is_output_directory(path) and _holds_only_outputs(path):
        text = (
            "ksd-tf wrote this directory, and skips it inside a dataset while this file exists.\n"
        )
        (path / MARKER_NAME).write_text(text, encoding="utf-8")


def is_output_directory(path: str | Path) -> bool:
    """Return whether `path` is a marked directory, a run, a study or an export."""
    return os.path.exists(os.path.join(path, MARKER_NAME)) or any(
        has_record(path, record_name) for record_name in RECORD_KEYS
    )


def has_record(directory: str | Path, record_name: str) -> bool:
    """Return whether `directory` holds a valid `record_name`, one of `RECORD_KEYS`."""
    path = os.path.join(directory, record_name)
    try:
        if not os.path.isfile(path) or os.path.getsize(path) > MAX_RECORD_BYTES:
            return False
        record = json.loads(Path(path).read_bytes())
    except ValueError, RecursionError:
        return False
    return isinstance(record, dict) and RECORD_KEYS[record_name] <= record.keys()


def require_work_directory(path: str | Path, record_name: str) -> bool:
    """Check that a run or study directory is new, is empty, or holds its own record.

    Args:
        path: The directory.
        record_name: `RUN_RECORD` or `STUDY_RECORD`.

    Returns:
        Whether the directory holds that record.

    Raises:
        OutputError: If it holds anything else, or cannot be written.
    """
    path = Path(path).expanduser()
    require_writable(path)
    if not path.exists() or not any(_iterate_content(path)):
        return False
    if has_record(path, record_name):
        return True
    if has_record(path, RUN_RECORD):
        reason = "holds a single run"
    elif has_record(path, STUDY_RECORD):
        reason = "holds a search or a comparison"
    elif (path / record_name).exists():
        reason = f"holds a {record_name} that is corrupt or was not written by ksd-tf"
    else:
        reason = f"is not empty, and has no {record_name}"
    raise OutputError(f"{path} {reason}. Use a new or empty directory as --out.")


def _select_existing_paths(inputs: Inputs) -> list[Path]:
    paths = (Path(name).expanduser() for name in inputs if name)
    return [path for path in paths if os.path.exists(path)]


def _iterate_content(directory: Path) -> Iterator[Path]:
    """Yield the entries of `directory`, without locks, temporary files and system files."""
    for path in directory.iterdir():
        if not (path.name in BOOKKEEPING_NAMES or path.match(f".*{TEMPORARY_SUFFIX}")):
            yield path


def _holds_only_outputs(directory: Path) -> bool:
    """Return whether a dataset would read no file below `directory`."""
    return is_output_directory(directory) or all(
        path.is_dir(follow_symlinks=False) and _holds_only_outputs(path)
        for path in _iterate_content(directory)
    )


def _is_listed(path: Path, root: Path) -> bool:
    """Return whether listing the directory `root` reaches `path`, or would once it exists."""
    if not root.is_dir():
        return False
    # An atomic write replaces a final symbolic link, and a plain write follows it: check both.
    targets = {path.resolve(), path.absolute().parent.resolve() / path.name}
    if any(_is_inside(target, root) for target in targets):
        return True
    has_hard_links = path.is_file() and path.stat().st_nlink > 1
    for entry in _iterate_entries(root):
        if has_hard_links and os.path.isfile(entry) and path.samefile(entry):
            return True
        if entry.is_symlink():
            linked = Path(entry.path).resolve()
            is_skipped = root.resolve().is_relative_to(linked) or is_output_directory(linked)
            if not is_skipped and any(_is_inside(target, linked) for target in targets):
                return True
    return False


def _is_inside(path: Path, root: Path) -> bool:
    """Return whether `path` is `root`, or is below it and in no hidden or output directory."""
    for ancestor in (path, *path.parents):
        if ancestor == root or (ancestor.exists() and root.exists() and ancestor.samefile(root)):
            return True
        if ancestor != path and (ancestor.name.startswith(".") or is_output_directory(ancestor)):
            return False
    return False


def _iterate_entries(root: Path) -> Iterator[os.DirEntry[str]]:
    """Yield the entries below `root`, skipping what a dataset's listing skips."""
    resolved_root = root.resolve()
    pending, visited = [resolved_root], {resolved_root}
    while pending:
        try:
            with os.scandir(pending.pop()) as iterator:
                entries = [entry for entry in iterator if not entry.name.startswith(".")]
        except PermissionError:
            continue
        for entry in entries:
            yield entry
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                directory = Path(entry.path).resolve()
                is_loop = directory in visited or resolved_root.is_relative_to(directory)
                if not (is_loop or is_output_directory(directory)):
                    visited.add(directory)
                    pending.append(directory)
