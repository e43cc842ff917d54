"""What the trainer and its callbacks cost: host time, scoring, and the delay after Ctrl-C."""

import argparse
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.common import enter_scratch_directory, print_target_result
from ksd_tf.commands.planning import plan_run
from ksd_tf.commands.train import run_training
from ksd_tf.errors import Interrupted
from ksd_tf.runtime.process import load_tensorflow

load_tensorflow()

from ksd_tf.training.trainer import Trainer, TrainerCallback  # noqa: E402

TINY = {"width": 2, "latent_size": 4, "outputs": 4, "batch_size": 4, "precision": "float32"}


class Interrupter(TrainerCallback):
    """Sends SIGINT from another thread, 2 s into training."""

    def on_train_begin(self, logs: Any) -> None:
        threading.Timer(2, self._send_signal).start()

    def _send_signal(self) -> None:
        self.signal_time = time.monotonic()
        signal.raise_signal(signal.SIGINT)


def measure_cpu_seconds(settings: dict[str, Any]) -> tuple[Any, float, float]:
    """Return a run's history, and its CPU time inside and between the executor's calls."""
    run_steps, times = Trainer._run_steps, []

    def run_timed_steps(trainer: Trainer, count: int) -> None:
        times.append(time.process_time())
        run_steps(trainer, count)
        times.append(time.process_time())

    with patch.object(Trainer, "_run_steps", run_timed_steps):
        history = run_training(plan_run(settings | {"stop_on_failure": False}))
    inside = sum(times[1::2]) - sum(times[::2])
    return history, inside, times[-1] - times[0] - inside


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=lambda name: str(Path(name).resolve()))
    parser.add_argument("--resolution", default="64")
    parser.add_argument("--minutes", type=float, default=3)
    arguments = parser.parse_args()
    with enter_scratch_directory(cold=False):
        tiny = TINY | {"steps": 3000, "score_every": 10**6, "augment": False, "out": "tiny"}
        history, _, between = measure_cpu_seconds(tiny)
        milliseconds = 1000 * between / history.step
        print_target_result(
            "Host time under 0.05 ms a step", f"{milliseconds:.3f} ms", milliseconds < 0.05
        )

        settings = {"dataset": arguments.dataset, "resolution": arguments.resolution, "out": "run"}
        history, inside, between = measure_cpu_seconds(
            settings | {"max_minutes": arguments.minutes}
        )
        point_count, fraction = len(history.curve()), between / (inside + between)
        step_time = f"{1000 * history.seconds / history.step:.0f} ms a step"
        print_target_result("At least 8 scores", f"{point_count}, at {step_time}", point_count >= 8)
        print_target_result("Callbacks under 5% of CPU time", f"{fraction:.1%}", fraction < 0.05)

        interrupter = Interrupter()
        with suppress(Interrupted):
            run_training(plan_run({"out": "run", "max_minutes": 60}), callbacks=[interrupter])
        delay = time.monotonic() - interrupter.signal_time
        print_target_result("Saved about a second after Ctrl-C", f"{delay:.1f} s", delay < 1.5)


if __name__ == "__main__":
    main()
