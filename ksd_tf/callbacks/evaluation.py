"""Record a run's curves in its history, and keep its best generator."""

import numpy as np

from ksd_tf.data.image_dataset import get_chunk_size
from ksd_tf.metrics import distances
from ksd_tf.metrics.features.extractor import get_builtin_extractor
from ksd_tf.training.evaluation_schedule import MAX_SAMPLE_COUNT
from ksd_tf.training.overfitting_probe import MAX_REAL_COUNT
from ksd_tf.training.statistics import LOSS_NAMES
from ksd_tf.training.trainer import Logs, TrainerCallback

REAL_COUNT = 2000
MIN_LOSS_INTERVAL, LOSS_INTERVAL_DIVISOR = 10, 100
MIN_SATURATED_STEPS = 20


class LossRecorder(TrainerCallback):
    """Appends to `history.losses`, at an interval that grows with the run."""

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        history, statistics = self.trainer.history, self.trainer.statistics
        first_step = history.step - len(statistics["generator_loss"]) + 1
        while (step := max(self._get_next_step(), first_step)) <= history.step:
            losses = {name: float(statistics[name][step - first_step]) for name in LOSS_NAMES}
            history.losses.append({"step": step, **losses})

    def _get_next_step(self) -> int:
        if not (rows := self.trainer.history.losses):
            return 1
        step = int(rows[-1]["step"])
        return step + max(MIN_LOSS_INTERVAL, step // LOSS_INTERVAL_DIVISOR)


class Evaluator(TrainerCallback):
    """Scores the EMA generator in builtin features, and adds the results to each epoch's logs."""

    def on_train_begin(self, logs: Logs) -> None:
        real = get_builtin_extractor().extract_cached(self.trainer.train_images.sample(REAL_COUNT))
        self._real_mean, self._real_factor = distances.compute_moments(real["features"])
        # Trace each function before the clock starts, on as few images as it accepts.
        self.trainer.snapshot.update(2)
        self._extract_fake_features(2)
        if self.trainer.probe:
            self.trainer.probe.measure_overfitting(2)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        trainer, history = self.trainer, self.trainer.history
        row = self._compute_metrics() | {"step": history.step, "seconds": history.seconds}
        logs.update(row)
        if history.failure_state.get("stall", 0) >= min(MIN_SATURATED_STEPS, history.step):
            row["saturated"] = True
        # An extended run never had this evaluation, so it must not change the scores or the best.
        if not trainer.is_evaluation_scheduled:
            history.final = row
            return
        history.scores.append(row)
        if not history.best or row["frechet"] < history.best["frechet"]:
            history.best, trainer.best_weights = row, trainer.snapshot.read_weights()

    def on_train_end(self, logs: Logs) -> None:
        history = self.trainer.history
        if history.scores and history.scores[-1]["step"] == history.step:
            history.final = history.scores[-1]

    def _compute_metrics(self) -> Logs:
        trainer, count = self.trainer, self.trainer.sample_count
        trainer.snapshot.update(count)
        mean, factor = distances.compute_moments(self._extract_fake_features(count))
        real = (self._real_mean, self._real_factor)
        metrics = {
            "frechet": distances.compute_frechet_from_moments(*real, mean, factor),
            "spread": float(np.square(factor).sum() / max(np.square(real[1]).sum(), 1e-12)),
        }
        if trainer.probe:
            real_count = MAX_REAL_COUNT * count // MAX_SAMPLE_COUNT
            metrics["gap"] = trainer.probe.measure_overfitting(real_count)
        if trainer.run.settings.augment:
            metrics["augmentation"] = float(trainer.gan.augment_probability.numpy())
        return metrics

    def _extract_fake_features(self, count: int) -> np.ndarray:
        run, features = self.trainer.run, []
        labels, chunk_size = (
            run.data.sample_stratified_labels(count),
            get_chunk_size(run.image_spec),
        )
        for seeds in np.split(np.arange(count), range(chunk_size, count, chunk_size)):
            images = self.trainer.snapshot.generate_images(
                seeds, None if labels is None else labels[seeds]
            )
            features.append(get_builtin_extractor()(images)["features"])
        return np.concat(features)
