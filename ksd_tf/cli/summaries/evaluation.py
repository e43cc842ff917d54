"""Summaries of the evaluation commands."""

from collections.abc import Iterator

from ksd_tf.cli.summaries.serving import summarize_export
from ksd_tf.cli.summaries.table import align_columns
from ksd_tf.config.defaults import Values
from ksd_tf.reports.text import format_metric_table, format_protocol


def summarize_evaluate(result: Values) -> Iterator[str]:
    """Yield the lines that show the metrics and the protocol."""
    protocol, available = result["protocol"], result["available"]
    yield from align_columns(format_metric_table(result))
    yield f"\nProtocol: {format_protocol(protocol)}"
    if protocol["real_count"] < available["real"] or protocol["fake_count"] < available["fake"]:
        yield "These are random subsets: --real-count and --count take more."
    if "trained_on" in result:
        if result["trained_on"] is None:
            yield "The run's dataset is missing or changed, so its overlap with these is unknown."
        else:
            trained_count, real_count = result["trained_on"], available["real"]
            yield f"The run trained on {trained_count:,} of these {real_count:,} real images."
    if "by_class" in result:
        yield f"--json has metrics by class, with samples assigned by {result['classes_from']}."
    if "fid" not in result:
        yield "This is not FID. For FID and IS, use --features inception with its own weights."


def summarize_audit(result: Values) -> Iterator[str]:
    """Yield the lines that show the flagged count and the calibration."""
    calibration = result["calibration"]
    yield f"{len(result['flagged']):,} of {result['count']:,} samples are flagged as copies."
    if result["sheet"]:
        yield f"Each is shown to the left of its source in {result['sheet']}"
    yield (
        f"The threshold comes from {calibration['held_out']:,} validation and "
        f"{calibration['leave_one_out']:,} left-out training images, on which false positives "
        f"are at most {calibration['false_alarm_bound']:.1%} (95% confidence)."
    )
    yield "A clean audit is no privacy guarantee."


def summarize_ranking(result: Values) -> Iterator[str]:
    """Yield the lines that show the table and the verdict of `tune` or `compare`."""
    if "worker" in result:
        yield f"No trials are left. The chief writes the result in {result['out']}"
        return
    yield from align_columns(result["table"])
    yield f"\n{result['verdict']}"
    yield f"Protocol: {format_protocol(result['protocol'])}"
    if "export" in result:
        yield from summarize_export(result)
    if "config" in result:
        yield f"Settings for `train --config`: {result['config']}"
