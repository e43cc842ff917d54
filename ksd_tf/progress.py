"""Progress of long work: a bar on a terminal, and occasional log lines elsewhere."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

log = logging.getLogger(__name__)
LOG_INTERVAL_SECONDS = 15


class ProgressBar:
    """Shows the completed fraction of a task, and the remaining time.

    Args:
        task: The label, such as "Training".
        fraction: The fraction that was already complete, from 0 to 1.
    """

    def __init__(self, task: str, fraction: float = 0.0) -> None:
        self._task, self._initial_fraction = task, fraction
        self._start_time = self._last_log_time = time.monotonic()
        self._bar: tqdm[Any] = tqdm(
            desc=task,
            total=1.0,
            initial=fraction,
            bar_format="{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}",
            disable=not (sys.stderr.isatty() and log.isEnabledFor(logging.INFO)),
            smoothing=0.05,
            dynamic_ncols=True,
            delay=0.5,
            leave=False,
        )

    def show(self, fraction: float, detail: str = "") -> None:
        """Set the completed `fraction`, and the text after the bar."""
        now, fraction = time.monotonic(), min(fraction, 1.0)
        gained = fraction - self._initial_fraction
        if not self._bar.disable:
            self._bar.set_postfix_str(detail, refresh=False)
            self._bar.update(fraction - self._bar.n)
        elif now - self._last_log_time >= LOG_INTERVAL_SECONDS and gained > 0:
            self._last_log_time = now
            remaining = format_duration((now - self._start_time) * (1 - fraction) / gained)
            log.info(f"{self._task} {fraction:.0%}, {remaining} left{detail and ', ' + detail}")

    def close(self) -> None:
        """Remove the bar."""
        self._bar.close()


def track[T](items: Iterable[T], total: int, task: str) -> Iterator[T]:
    """Yield the `total` elements of `items`, with a progress bar labeled `task`."""
    progress_bar = ProgressBar(task)
    try:
        for count, item in enumerate(items, 1):
            yield item
            progress_bar.show(count / total)
    finally:
        progress_bar.close()


def iterate_slices(count: int, size: int, task: str) -> Iterator[slice]:
    """Yield slices of at most `size` that cover `range(count)`, with a progress bar."""
    starts = range(0, count, size)
    return track((slice(i, min(i + size, count)) for i in starts), len(starts), task)


def format_duration(seconds: float) -> str:
    """Return `seconds` in the most readable unit, such as "45 s", "10 min" or "2.0 h"."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
