"""Read the preview grids that training writes."""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

from ksd_tf.reports.figures import Figure

PREVIEW_PATTERN = f"step-{'[0-9]' * 10}.png"


def select_previews(directory: Path, count: int, max_step: int = sys.maxsize) -> list[Figure]:
    """Return up to `count` previews in step order, evenly spaced, that end with the newest.

    Args:
        directory: The run's `previews/`.
        count: The largest number to return.
        max_step: Later previews, from steps that no checkpoint holds, are left out.
    """
    paths = {int(path.stem.removeprefix("step-")): path for path in directory.glob(PREVIEW_PATTERN)}
    steps = sorted(step for step in paths if step <= max_step)
    indices = np.linspace(len(steps) - 1, 0, min(count, len(steps))).round().astype(int)
    previews = []
    for step in (steps[index] for index in reversed(indices)):
        with suppress(FileNotFoundError):  # a live run removed it
            previews.append(Figure(f"Step {step:,}", paths[step].read_bytes()))
    return previews
