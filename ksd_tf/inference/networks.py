"""Build the networks of a stored run."""

import dataclasses
from typing import Any

from ksd_tf import networks
from ksd_tf.config.names import Precision
from ksd_tf.runs.run import Run


def get_network_config(run: Run, precision: Precision = "float32") -> networks.Blueprint:
    """Return the blueprint of `run`'s networks, computing in `precision`."""
    values: dict[str, Any] = {
        "channels": run.data.channels,
        "classes": len(run.data.class_names),
        "dtype": precision if precision == "float32" else f"mixed_{precision}",
    }
    # A field without a setting of the same name raises here, and never takes its default.
    for field in dataclasses.fields(networks.Blueprint):
        if field.name not in values:
            values[field.name] = getattr(run.settings, field.name)
    return networks.Blueprint(**values)
