"""Write a grid of samples at each evaluation."""

import math
from pathlib import Path

import numpy as np

from ksd_tf.image_grid import make_grid, write_png
from ksd_tf.training.trainer import Logs, TrainerCallback

MAX_COLUMNS, MIN_COLUMNS, MAX_PIXELS = 8, 2, 2**19


class PreviewWriter(TrainerCallback):
    """Writes `previews/step-N.png` from fixed seeds: 64 images, or fewer if they are large.

    Attributes:
        path: The latest preview that this callback wrote.
        shape: Its (height, width, channels).
    """

    path: Path | None = None
    shape: tuple[int, ...] = ()

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        trainer, run = self.trainer, self.trainer.run
        columns = math.isqrt(MAX_PIXELS // run.image_spec.pixel_count)
        seeds = np.arange(min(max(columns, MIN_COLUMNS), MAX_COLUMNS) ** 2)
        trainer.snapshot.update(trainer.sample_count)
        images = trainer.snapshot.generate_images(seeds, run.data.get_round_robin_labels(seeds))
        grid = make_grid(images)
        self.path, self.shape = run.previews / f"step-{trainer.history.step:010d}.png", grid.shape
        write_png(self.path, grid)
