"""The wall time that a run spends on anything but training steps, with a cold cache."""

import argparse
import sys
from pathlib import Path

from benchmarks.common import enter_scratch_directory, measure_process, print_target_result

# Runs `train` with a callback that adds up the time inside the compiled steps.
TRAIN_SCRIPT = """
import json, sys, ksd_tf
from ksd_tf.runtime.process import load_tensorflow
load_tensorflow()
from ksd_tf.training.trainer import TrainerCallback

class StepTimer(TrainerCallback):
    seconds = 0.0

    def on_train_batch_end(self, batch, logs=None):
        step_count = len(self.trainer.statistics["generator_loss"])
        self.seconds += step_count * self.trainer.seconds_per_step

timer = StepTimer()
result = ksd_tf.train(dataset=sys.argv[1], max_minutes=float(sys.argv[2]), callbacks=[timer])
print(json.dumps({"step_seconds": timer.seconds, "loop_seconds": result["seconds"]}))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=lambda name: Path(name).resolve(), help="a dataset's path")
    parser.add_argument("--minutes", type=float, default=2)
    arguments = parser.parse_args()
    with enter_scratch_directory():
        run = measure_process(
            sys.executable, "-c", TRAIN_SCRIPT, arguments.dataset, arguments.minutes
        )
    step_seconds, loop_seconds = run.result["step_seconds"], run.result["loop_seconds"]
    fraction = 1 - step_seconds / loop_seconds
    print_target_result("Callbacks under 5% of the loop", f"{fraction:.1%}", fraction < 0.05)
    overhead = run.seconds - step_seconds
    print_target_result(
        f"Under 20 s in all around a {arguments.minutes:g}-minute run",
        f"{overhead:.1f} s",
        overhead < 20,
    )


if __name__ == "__main__":
    main()
