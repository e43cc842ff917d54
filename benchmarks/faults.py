"""Long checks that nothing is lost: kills at random moments, and a 100,000-step run."""

import argparse
import random
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import KSD_TF, enter_scratch_directory, print_target_result, run_command
from ksd_tf.runs.run import Run

TINY = ["--width=2", "--latent-size=4", "--outputs=4", "--batch-size=4", "--no-augment"]
TINY += ["--precision=float32"]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
STEPS_PER_KILL = 20


def check_kills(count: int) -> None:
    """Each process extends the run a little, and dies while it trains, saves or exports."""
    flags = ["train", *TINY, "--deterministic", "--score-every=50", "--out=killed"]
    rng, kill_counts = random.Random(0), {"killed/checkpoints": 0, "saved_models/killed": 0}
    for number in range(1, count + 1):
        steps = f"--steps={number * STEPS_PER_KILL}"
        process = subprocess.Popen([*KSD_TF, *flags, steps, "--checkpoint-minutes=0"], **QUIET)
        watched = rng.choice(list(kill_counts))
        stale = set(Path(watched).glob(".*.partial"))
        while process.poll() is None and not set(Path(watched).glob(".*.partial")) - stale:
            time.sleep(0.0005)
        time.sleep(rng.choice([0, rng.uniform(0, 0.5)]))
        process.kill()
        assert process.wait() in (0, -9), "a run failed to resume"
        kill_counts[watched] += bool(set(Path(watched).glob(".*.partial")) - stale)
    run_command(*flags, steps)
    run_command(*flags, steps, "--out=uninterrupted")
    a, b = (Run.open(name).load_checkpoint().arrays for name in ("killed", "uninterrupted"))
    is_identical = a.keys() == b.keys() and all(
        np.array_equal(array, b[group][name]) for group in a for name, array in a[group].items()
    )
    are_exports_complete = all(
        (p / "saved_model.pb").exists() for p in Path("saved_models/killed").glob("[0-9]*")
    )
    saves, exports = kill_counts.values()
    print_target_result(
        f"Identical after {count} kills",
        f"{saves} during a save, {exports} during an export",
        is_identical and are_exports_complete,
    )


def check_long_run(steps: int) -> None:
    process, usage = (
        psutil.Popen([*KSD_TF, "train", *TINY, f"--steps={steps}", "--out=long"], **QUIET),
        [],
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            usage.append((process.memory_info().rss / 1e6, process.num_fds()))
        time.sleep(1)
    progress = Run.open("long").load_checkpoint().progress
    (memory, files), (later_memory, later_files) = (usage[len(usage) * n // 10] for n in (3, 9))
    step_milliseconds = (
        1000
        * np.diff([r["seconds"] for r in progress.scores])
        / np.diff([r["step"] for r in progress.scores])
    )
    disk = sum(path.stat().st_size for path in Path("long").rglob("*")) / 1e6
    figures = (
        f"{memory:.0f} then {later_memory:.0f} MB, {files} then {later_files} open files, "
        f"{step_milliseconds[0]:.1f} then {step_milliseconds[-1]:.1f} ms a step, "
        f"{disk:.1f} MB on disk"
    )
    is_flat = (
        later_memory < 1.05 * memory
        and later_files <= files + 1
        and step_milliseconds[-1] < 1.25 * step_milliseconds[0]
    )
    print_target_result(
        f"Flat over {progress.step:,} steps", figures, is_flat and progress.step == steps
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--steps", type=int, default=100_000)
    arguments = parser.parse_args()
    with enter_scratch_directory():
        if arguments.kills:
            check_kills(arguments.kills)
        if arguments.steps:
            check_long_run(arguments.steps)


if __name__ == "__main__":
    main()
