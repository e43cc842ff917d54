import numpy as np

from ksd_tf.commands.planning import plan_run
from ksd_tf.commands.train import run_training
from ksd_tf.runs.run import Run
from tests.helpers import TINY


def train_without_export(callbacks=(), **settings):
    """Train or resume a run, and return its history."""
    return run_training(plan_run(settings), callbacks=callbacks)


def train_tiny(out="run", **settings):
    return train_without_export(**TINY | {"out": out} | settings)


def drop_seconds(rows):
    return [{name: value for name, value in row.items() if name != "seconds"} for row in rows]


def assert_equal_runs(first, second):
    a, b = (Run.open(directory).load_checkpoint() for directory in (first, second))
    assert a.progress.losses == b.progress.losses
    assert drop_seconds(a.progress.curve()) == drop_seconds(b.progress.curve())
    assert a.progress.failure_state == b.progress.failure_state
    np.testing.assert_equal(a.arrays, b.arrays)
