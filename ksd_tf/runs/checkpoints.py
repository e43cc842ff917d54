"""Checkpoints: .npz files of arrays named "<group>/<variable>", with the history as JSON."""

import json
import logging
import zipfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ksd_tf.errors import RunError
from ksd_tf.files import atomic_write
from ksd_tf.runs import migrations
from ksd_tf.runs.format import FORMAT_VERSION, require_readable

log = logging.getLogger(__name__)
KEPT_CHECKPOINT_COUNT = 2
# Near its baseline the builtin score drifts by 15% while samples still improve.
BEST_SCORE_RATIO = 2 / 3
_READ_ERRORS = (zipfile.BadZipFile, ValueError, KeyError, EOFError, RuntimeError, OSError)

type NamedArrays = dict[str, np.ndarray]
type Arrays = dict[str, NamedArrays]  # by group
type Row = dict[str, float]


@dataclass
class TrainingHistory:
    """The position of a run, and what it has measured.

    Attributes:
        step: Generator updates so far.
        seconds: Training time so far, without start-up and compilation.
        losses: One row for each logged step.
        scores: One row for each scheduled evaluation.
        best: The row of `scores` whose generator is in the checkpoint's `best` group.
        final: The evaluation of the last generator, once the run has ended.
        sample_count: Samples in each evaluation. It never changes, because the score depends on it.
        failure_state: The state of `diagnostics.detect_failures`.
    """

    step: int = 0
    seconds: float = 0.0
    losses: list[Row] = field(default_factory=list)
    scores: list[Row] = field(default_factory=list)
    best: Row | None = None
    final: Row | None = None
    sample_count: int | None = None
    failure_state: dict[str, float] = field(default_factory=dict)

    def curve(self) -> list[Row]:
        """Return the scores, ending with the last generator's."""
        return self.scores + ([self.final] if self.final and self.final not in self.scores else [])

    def select_generator(self) -> tuple[str, int]:
        """Return the group and step of the last generator, unless one was clearly better."""
        if self.best and self.best["frechet"] < BEST_SCORE_RATIO * self.curve()[-1]["frechet"]:
            return "best", int(self.best["step"])
        return "last", self.step

    def truncate(self, step: int) -> None:
        """Return to the earlier `step`, and drop the rows after it."""
        self.step, self.failure_state = step, {}
        self.losses = [row for row in self.losses if row["step"] <= step]
        self.scores = [row for row in self.scores if row["step"] <= step]
        self.best = self.best if self.best in self.scores else None
        self.final = next((row for row in self.scores if row["step"] == step), None)


@dataclass
class Checkpoint:
    """A run's history, and its variables by group and name."""

    progress: TrainingHistory
    arrays: Arrays


def save(directory: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` atomically, then delete all but the newest few in `directory`."""
    metadata = {"format_version": FORMAT_VERSION, "progress": asdict(checkpoint.progress)}
    members: dict[str, Any] = {
        f"{group}/{name}": array
        for group, arrays in checkpoint.arrays.items()
        for name, array in arrays.items()
    }
    path = directory / f"step-{checkpoint.progress.step:010d}.npz"
    with atomic_write(path) as file:
        # `meta` is last, so that a truncated zip index lacks it.
        np.savez(file, **members, meta=np.frombuffer(json.dumps(metadata).encode(), np.uint8))
    # A later file is corrupt or was rolled back: the run resumed from an earlier one.
    kept = [other for other in paths(directory) if other <= path][:KEPT_CHECKPOINT_COUNT]
    for other in set(paths(directory)) - set(kept):
        with suppress(PermissionError):  # on Windows, while another process reads it
            other.unlink()


def paths(directory: Path) -> list[Path]:
    """Return the checkpoint files in `directory`, newest first."""
    return sorted(directory.glob("step-" + "[0-9]" * 10 + ".npz"), reverse=True)


def latest(directory: Path, groups: Collection[str] | None = None) -> Checkpoint | None:
    """Read the newest valid checkpoint, in the current format. A trainer may be writing others.

    Args:
        directory: A run's `checkpoints` directory.
        groups: The groups of arrays to read. Default: all.

    Returns:
        The checkpoint, or None if `directory` has none.
    """
    corrupt: set[Path] = set()
    while remaining := [path for path in paths(directory) if path not in corrupt]:
        path = remaining[0]
        try:
            return _read_checkpoint(path, groups)
        except PermissionError:
            raise
        except _READ_ERRORS as error:
            corrupt.add(path)
            if path.exists():  # otherwise the trainer has replaced it with a newer one
                log.warning(f"The checkpoint {path} is corrupt ({error}); trying the previous one.")
    if corrupt:
        raise RunError(f"Every checkpoint in {directory} is corrupt. Restore one from a backup.")
    return None


def _read_checkpoint(path: Path, groups: Collection[str] | None) -> Checkpoint:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
        # Verify every member, so that readers of different groups select the same checkpoint.
        if (groups is None or groups) and (member := stored.zip and stored.zip.testzip()):
            raise ValueError(f"wrong checksum for {member}")
        metadata = json.loads(stored["meta"].tobytes())
        require_readable(metadata, path)
        arrays: Arrays = {}
        for member in stored.files:
            group, _, name = member.partition("/")
            if name and (groups is None or group in groups):
                arrays.setdefault(group, {})[name] = stored[member]
    progress = TrainingHistory(**metadata["progress"])
    if metadata["format_version"] == 1:
        progress.sample_count = migrations.FORMAT_1_SAMPLE_COUNT
        arrays = migrations.name_format_1_arrays(arrays, path)
    return Checkpoint(progress, arrays)
