"""The time that a default search takes, the time outside training, and memory over 50 trials."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.common import (
    enter_scratch_directory,
    measure_process,
    print_target_result,
    run_command,
)

MEMORY_SCRIPT = """
import json, logging, psutil, ksd_tf
megabytes, log = [], logging.getLogger("ksd_tf.commands.trials")  # it writes a line for each trial
log.setLevel(logging.INFO)
log.addFilter(lambda _: megabytes.append(psutil.Process().memory_info().rss / 1e6))
ksd_tf.tune(trials=50, steps=3, count=100, seeds=1, finalists=1)
print(json.dumps(megabytes))
"""


def measure_duration(_: Path) -> None:
    seconds = run_command("tune").seconds
    print_target_result("A default search in about 5 minutes", f"{seconds:.0f} s", seconds < 330)


def measure_overhead(source: Path) -> None:
    run_command(
        "compare",
        "--dataset",
        source,
        "--max-minutes=0.5",
        "--seeds=1",
        "--features=builtin",
        "--out=study",
    )
    files = sorted(Path("study/results").glob("*.json"), key=lambda path: path.stat().st_mtime)
    interval = np.diff([path.stat().st_mtime for path in files]).mean()
    overhead_seconds = interval - np.mean(
        [json.loads(path.read_text())["seconds"] for path in files[1:]]
    )
    print_target_result(
        "Under 15% of a 30 s trial outside training",
        f"{overhead_seconds:.1f} s",
        overhead_seconds < 4.5,
    )


def measure_memory(_: Path) -> None:
    megabytes = measure_process(sys.executable, "-c", MEMORY_SCRIPT).result
    early, late = megabytes[9], megabytes[49]
    figures = f"{early:.0f} MB after 10 and {late:.0f} MB after 50"
    print_target_result("Flat memory over 50 trials", figures, late < 1.1 * early)


def main() -> None:
    checks = {"duration": measure_duration, "overhead": measure_overhead, "memory": measure_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=lambda name: Path(name).resolve(), help="a large dataset")
    parser.add_argument("--only", nargs="+", choices=checks, default=checks)
    arguments = parser.parse_args()
    for name in arguments.only:
        with enter_scratch_directory():
            checks[name](arguments.source)


if __name__ == "__main__":
    main()
