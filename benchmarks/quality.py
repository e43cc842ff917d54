"""Sample quality against training time, for ksd-tf and for baselines.

Trainers run side by side, one core each. Rows that are already in --results are kept.

A baseline's COMMAND, such as a script in benchmarks/peers, receives four more arguments: an .npz of
the training images without alpha, the .npz of samples to write, the seconds and the seed. The last
line that it prints is its step count.
"""

import argparse
import json
import os
import shlex
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import numpy as np
from matplotlib.figure import Figure

from benchmarks.common import KSD_TF, measure_process, print_table_row, run_command
from ksd_tf.files import compute_short_hash
from ksd_tf.image_grid import composite_alpha

METRICS = ("frechet", "kid", "kid_std", "recall", "coverage")
RUN_CHECKOUT = (
    "import runpy, sys; sys.path[0] = sys.argv.pop(1); runpy.run_module('ksd_tf', {}, '__main__')"
)

type Trainer = Callable[[Path, float, int], dict]  # (samples, seconds, seed) to a row's values


def train_product(
    command: list, flags: list, sample_count: int, samples: Path, seconds: float, seed: int
) -> dict:
    with tempfile.TemporaryDirectory() as directory:
        outputs = ["--out", f"{directory}/run", "--export-dir", f"{directory}/export", "--json"]
        budget = ["--max-minutes", seconds / 60, "--seed", seed]
        training = measure_process(*command, "train", *budget, *outputs, *flags)
        measure_process(*command, "sample", outputs[1], "--count", sample_count, "--out", samples)
    return {"steps": training.result["steps"], "process_seconds": round(training.seconds)}


def train_baseline(command: str, data: Path, samples: Path, seconds: float, seed: int) -> dict:
    training = measure_process(*shlex.split(command), data, samples, seconds, seed)
    return {"steps": training.result, "process_seconds": round(training.seconds)}


def remove_alpha(path: Path) -> None:
    """Composite the images of an .npz file over white, so that all trainers are scored alike."""
    if (images := np.load(path)["images"]).shape[-1] == 4:
        np.savez(path, images=composite_alpha(images))


def compute_metrics(data: Path, samples: Path, flags: list[str]) -> dict[str, float]:
    result = run_command("evaluate", "--real", data, "--fake", samples, *flags).result
    flagged = run_command("audit", "--train", data, "--samples", samples).result["flagged"]
    return {name: result[name] for name in METRICS} | {"near-duplicates": len(flagged)}


def plot_results(rows: list[dict], path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="minutes of training", ylabel="Fréchet distance")
    for name in dict.fromkeys(row["name"] for row in rows):
        points = np.array([(r["seconds"] / 60, r["frechet"]) for r in rows if r["name"] == name])
        times = np.unique(points[:, 0])
        means = [points[points[:, 0] == time, 1].mean() for time in times]
        (line,) = axes.plot(times, means, "-o", label=name)
        axes.plot(*points.T, "_", color=line.get_color())
    axes.set(xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--resolution", required=True)
    parser.add_argument("--seconds", type=float, nargs="*", default=[120])
    for flag, metavar, description in (
        ("--variant", "NAME=SECONDS=FLAGS", "ksd-tf with more flags of `train`"),
        ("--checkout", "NAME=SECONDS=DIRECTORY", "another version of ksd-tf"),
        ("--baseline", "NAME=SECONDS=COMMAND", "another trainer"),
    ):
        options = {"action": "append", "default": [], "metavar": metavar, "help": description}
        parser.add_argument(flag, type=lambda text: text.split("=", 2), **options)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--sample-count", type=int, default=2000)
    parser.add_argument("--results", type=Path, default=Path("quality.json"))
    parser.add_argument("--evaluate-flags", type=shlex.split, default=["--features=dinov2"])
    options = parser.parse_args()
    for *_, directory in options.checkout:
        if not Path(directory, "ksd_tf", "__main__.py").exists():  # the installed one would run
            parser.error(f"--checkout: {directory} holds no ksd_tf package.")
    return options


def list_trainers(options: argparse.Namespace, data: Path) -> list[tuple[str, float, Trainer]]:
    def create_trainer(command: list, flags: str = "") -> Trainer:
        source = ["--dataset", options.dataset, "--resolution", options.resolution]
        return partial(train_product, command, source + shlex.split(flags), options.sample_count)

    python = [sys.executable, "-c", RUN_CHECKOUT]
    return [
        *((n, s, partial(train_baseline, command, data)) for n, s, command in options.baseline),
        *(("ksd-tf", seconds, create_trainer(KSD_TF)) for seconds in options.seconds),
        *((n, s, create_trainer([*python, directory])) for n, s, directory in options.checkout),
        *((n, s, create_trainer(KSD_TF, flags)) for n, s, flags in options.variant),
    ]


def main() -> None:
    options = parse_arguments()
    rows = json.loads(options.results.read_text()) if options.results.exists() else []
    (directory := options.results.with_suffix("")).mkdir(parents=True, exist_ok=True)
    data = directory / f"real-{compute_short_hash([options.dataset, options.resolution])}.npz"
    if not data.exists():
        if rows:
            sys.exit(f"{options.results} is for another dataset or resolution. Change --results.")
        run_command("data", options.dataset, "--resolution", options.resolution, "--out", data)
        remove_alpha(data)
    free_cores = SimpleQueue()
    for core in os.sched_getaffinity(0):
        free_cores.put(core)

    def run_job(key: dict, train: Trainer) -> dict:
        samples = directory / "{name}-{seconds:g}-{seed}.npz".format(**key)
        os.sched_setaffinity(0, {core := free_cores.get()})  # this thread's, which children inherit
        try:
            row = key | train(samples, key["seconds"], key["seed"])
            remove_alpha(samples)
            return row | compute_metrics(data, samples, options.evaluate_flags)
        finally:
            free_cores.put(core)

    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        jobs = []
        for seed in options.seeds:
            for name, seconds, train in list_trainers(options, data):
                key = {"name": name, "seconds": float(seconds), "seed": seed}
                if not any(key.items() <= row.items() for row in rows):
                    jobs.append(pool.submit(run_job, key, train))
        for job in as_completed(jobs):
            rows.append(job.result())
            options.results.write_text(json.dumps(rows, indent=1))
    for cells in [rows[0].keys(), *(row.values() for row in rows)]:
        print_table_row(list(cells))
    plot_results(rows, options.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
