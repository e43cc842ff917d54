"""One step of the paper's networks: beside PyTorch, beside stock Keras, and KSD beside hinge.

ksd-tf and PyTorch use bfloat16 if the processor has it. The first two targets assume that it does.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.common import (
    PEERS,
    enter_scratch_directory,
    measure_best_seconds,
    measure_process,
    print_target_result,
)
from ksd_tf.commands.planning import plan_run

ROUNDS = 10


def create_step(loss: str) -> Callable[[], object]:
    plan = plan_run({"dataset": "data.npz", "preset": "paper", "loss": loss})
    from ksd_tf.training.executor import TrainStepExecutor

    executor = TrainStepExecutor(plan.run, plan.images, plan.devices, plan.run.settings.precision)
    return partial(executor.run_steps, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer_python", help="a Python with PyTorch")
    torch = measure_process(parser.parse_args().peer_python, PEERS / "step.py").result
    stock = measure_process(sys.executable, PEERS / "keras_step.py").result
    with enter_scratch_directory():
        np.savez(
            "data.npz", images=np.random.default_rng(0).integers(0, 256, (256, 32, 32, 3), np.uint8)
        )
        steps = [create_step(loss) for loss in ("ksd_uniform", "hinge")]
        # Interleaved, so that a drift in the machine's speed affects both equally.
        ksd, hinge = 1000 * np.min(
            [[measure_best_seconds(s, 1) for s in steps] for _ in range(ROUNDS)], axis=0
        )
    print_target_result(
        "1.15x as fast as PyTorch", f"{ksd:.0f} against {torch:.0f} ms", 1.15 * ksd <= torch
    )
    print_target_result(
        "2x as fast as stock Keras", f"{ksd:.0f} against {stock:.0f} ms", 2 * ksd <= stock
    )
    print_target_result(
        "KSD within 2% of hinge", f"{ksd:.0f} against {hinge:.0f} ms", ksd <= 1.02 * hinge
    )


if __name__ == "__main__":
    main()
