"""Adapt the augmentation probability to the discriminator's overfitting."""

import math

from ksd_tf.training.augment import update_augment_probability
from ksd_tf.training.trainer import Logs, TrainerCallback

IMAGES_PER_UPDATE = 4096


class AugmentationController(TrainerCallback):
    """Updates `augment_probability` at fixed steps, if the run has a validation split."""

    def on_train_begin(self, logs: Logs) -> None:
        self._interval = math.ceil(IMAGES_PER_UPDATE / self.trainer.run.settings.batch_size)

    def get_step_limit(self) -> float:
        return self._interval - self.trainer.history.step % self._interval

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        trainer, probability = self.trainer, self.trainer.gan.augment_probability
        if trainer.history.step % self._interval == 0 and trainer.probe:
            score = trainer.devices.all_reduce_max(trainer.probe.measure_overfitting())
            image_count = self._interval * trainer.run.settings.batch_size
            probability.assign(
                update_augment_probability(float(probability.numpy()), score, image_count)
            )
