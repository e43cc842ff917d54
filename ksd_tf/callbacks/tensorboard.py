"""Copy the losses, scores and previews to TensorBoard."""

from collections.abc import Mapping

import tensorflow as tf

from ksd_tf.callbacks.preview import PreviewWriter
from ksd_tf.training.statistics import LOSS_NAMES
from ksd_tf.training.trainer import Logs, TrainerCallback

METRIC_NAMES = ("frechet", "spread", "gap", "augmentation")
Summary = tf.compat.v1.Summary


class TensorBoardWriter(TrainerCallback):
    """Writes to the run's `tensorboard` directory, from a graph, as serialized summaries.

    An eager `tf.summary.scalar` costs as much as a GPU's step, and `tf.summary.image` would encode
    the preview again.
    """

    def __init__(self, previews: PreviewWriter) -> None:
        super().__init__()
        self._previews = previews

    def on_train_begin(self, logs: Logs) -> None:
        directory = self.trainer.run.directory / "tensorboard"
        self._writer = tf.summary.create_file_writer(str(directory), max_queue=100)
        self._loss_row_count = len(self.trainer.history.losses)
        specs = (tf.TensorSpec([None], "string"), tf.TensorSpec([None], "int64"))
        self._write = tf.function(self._write_serialized, autograph=False).get_concrete_function(
            *specs
        )

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if rows := self.trainer.history.losses[self._loss_row_count :]:
            self._write_summaries(
                {row["step"]: _summarize_scalars(row, LOSS_NAMES) for row in rows}
            )
            self._loss_row_count += len(rows)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        summary = _summarize_scalars(logs, METRIC_NAMES)
        if path := self._previews.path:
            height, width, channels = self._previews.shape
            image = summary.value.add(tag="samples").image
            image.height, image.width, image.colorspace = height, width, channels
            image.encoded_image_string = path.read_bytes()
        self._write_summaries({self.trainer.history.step: summary})
        self._writer.flush()

    def on_train_end(self, logs: Logs) -> None:
        self._writer.close()

    def _write_summaries(self, summaries: Mapping[float, tf.compat.v1.Summary]) -> None:
        serialized = [summary.SerializeToString() for summary in summaries.values()]
        self._write(tf.constant(serialized), tf.constant(list(summaries), "int64"))

    def _write_serialized(self, summaries: tf.Tensor, steps: tf.Tensor) -> None:
        def write_next(index: tf.Tensor) -> list[tf.Tensor]:
            tf.summary.experimental.write_raw_pb(summaries[index], steps[index])
            return [index + 1]

        with self._writer.as_default():
            tf.while_loop(lambda index: index < tf.size(steps), write_next, [0])


def _summarize_scalars(row: Mapping[str, float], names: tuple[str, ...]) -> tf.compat.v1.Summary:
    return Summary(value=[Summary.Value(tag=n, simple_value=row[n]) for n in names if n in row])
