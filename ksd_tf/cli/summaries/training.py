"""Summaries of the training commands."""

from collections.abc import Iterator

from ksd_tf.cli.summaries.serving import summarize_export
from ksd_tf.cli.summaries.table import align_columns
from ksd_tf.config.defaults import Values
from ksd_tf.progress import format_duration


def summarize_train(result: Values) -> Iterator[str]:
    duration = format_duration(result["seconds"])
    yield f"Trained {result['steps']:,} steps in {duration}: {result['run']}"
    if "export" in result:
        yield from summarize_export(result)


def summarize_devices(result: Values) -> Iterator[str]:
    yield f"{result['devices']}, preset {result['preset']} at {result['resolution']} px"
    rows = [
        [row["precision"], f"{row['milliseconds']:.1f}", f"{row['error']:.1e}"]
        for row in result["checks"]
    ]
    yield from align_columns(
        [["Precision", "ms a step", "Relative error against the CPU in float32"], *rows]
    )
