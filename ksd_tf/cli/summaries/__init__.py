"""Each command's result as text."""

from collections.abc import Callable, Iterator
from typing import Any

from ksd_tf.cli.summaries import data, evaluation, serving, training
from ksd_tf.config.defaults import Values

SUMMARIES: dict[str, Callable[[Any], Iterator[str]]] = {
    "train": training.summarize_train,
    "devices": training.summarize_devices,
    "data": data.summarize_data,
    "sample": serving.summarize_sample,
    "project": serving.summarize_project,
    "explore": serving.summarize_explore,
    "export": serving.summarize_export,
    "evaluate": evaluation.summarize_evaluate,
    "audit": evaluation.summarize_audit,
    "tune": evaluation.summarize_ranking,
    "compare": evaluation.summarize_ranking,
}


def summarize(command_name: str, result: Values) -> str:
    """Return the text that a command prints without `--json`."""
    report = [f"Report: {result['report']}"] if "report" in result else []
    return "\n".join([*SUMMARIES[command_name](result), *report])
