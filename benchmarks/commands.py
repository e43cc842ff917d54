"""Time each command and the Python API, on a small and a large dataset, with peak memory."""

import argparse
import sys
from pathlib import Path

from benchmarks.common import (
    KSD_TF,
    enter_scratch_directory,
    measure_process,
    print_table_row,
    print_target_result,
    run_command,
)

API_SCRIPT = """
import json, sys, time, ksd_tf
times = []
for _ in range(2):
    start = time.monotonic()
    ksd_tf.sample(sys.argv[1], count=2000, out="api.npz")
    times.append(time.monotonic() - start)
print(json.dumps(times))
"""
EXPORT_FORMATS = ("savedmodel", "onnx", "litert")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=lambda name: Path(name).resolve(), help="a large dataset")
    large_dataset = parser.parse_args().dataset
    with enter_scratch_directory():
        seconds = min(measure_process(*KSD_TF, "train", "--help").seconds for _ in range(3))
        print_target_result("--help under 0.5 s", f"{seconds:.2f} s", seconds < 0.5)
        print_table_row(["Dataset", "Command", "Seconds", "Peak GB"])
        for run, dataset in (("small", "digits"), ("large", large_dataset)):
            commands = {
                "data": [dataset],
                "train --steps=100": ["--dataset", dataset, "--out", run],
                "sample --count=10000": [run, "--out=samples.npz"],
                "evaluate": [run],
                "audit": [run],
                **{f"export --format={name}": [run] for name in EXPORT_FORMATS},
            }
            for command, arguments in commands.items():
                measurement = run_command(*command.split(), *arguments)
                print_table_row([run, command, measurement.seconds, measurement.peak_gb])
            measurement = measure_process(sys.executable, "-c", API_SCRIPT, run)
            label = "ksd_tf.sample(count=2000), second call"
            print_table_row([run, label, measurement.result[1], measurement.peak_gb])


if __name__ == "__main__":
    main()
