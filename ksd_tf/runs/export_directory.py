"""Where a run's exports go. No two runs share a default directory."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from ksd_tf.files import compute_short_hash, get_cache_directory
from ksd_tf.outputs import EXPORT_RECORD, has_record, require_output_directory
from ksd_tf.runs.run import Run

DEFAULT_PARENT = Path("saved_models")


def get_export_directory(run: Run, requested: str | Path | None = None) -> Path:
    """Return the checked directory that holds the versions of `run`'s exports.

    Args:
        run: The run to export.
        requested: The user's choice. Default: the run's `export_dir`, else
            `saved_models/<run name>`, with the run's ID appended if another model is there.
    """
    if not (directory := requested or run.settings.export_dir):
        directory = DEFAULT_PARENT / run.name
        unique_directory = DEFAULT_PARENT / f"{run.name}-{run.run_id}"
        if unique_directory.exists() or not _is_available(directory, run):
            directory = unique_directory
    return require_output_directory(directory, run.input_paths)


@contextmanager
def reserve_export_directory(run: Run, requested: str | Path | None = None) -> Iterator[Path]:
    """Yield `get_export_directory(run, requested)`, while runs of the same name wait."""
    lock_name = compute_short_hash(["export", str((DEFAULT_PARENT / run.name).resolve())])
    with FileLock(get_cache_directory("locks") / lock_name):
        yield get_export_directory(run, requested)


def _is_available(directory: Path, run: Run) -> bool:
    """Return whether `directory` holds no version, or its newest one is an export of `run`."""
    versions = [path for path in directory.glob("*/") if path.name.isdecimal()]
    # Formats other than SavedModel number their versions in a subdirectory.
    versions = versions or [path for path in directory.glob("*/*/") if path.name.isdecimal()]
    if not versions:
        return True
    newest = max(versions, key=lambda path: int(path.name))
    if not has_record(newest, EXPORT_RECORD):
        return False
    record = json.loads((newest / EXPORT_RECORD).read_bytes())
    if "run_id" in record:
        return bool(record["run_id"] == run.run_id)
    # A format 1 export identifies its run only by the data and the settings.
    data = {"name": run.data.label, "count": run.data.count, "held_out": run.data.held_out}
    return (
        run.last_format_1_step > 0
        and record.get("data") == data
        and record.get("settings", {}).items() <= run.settings.model_dump().items()
    )
