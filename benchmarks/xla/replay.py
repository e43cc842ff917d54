"""Train with the programs of `benchmarks.xla.export`, and time a step against PyTorch.

    python -m benchmarks.xla.replay replay --out results --torch paper paper:100000 gpu:paper

A job's budget is steps (paper:100000), seconds (gpu:60s), or the seconds that an earlier job took
(gpu:paper). XLA compiles the operations that TensorFlow would give it. TensorFlow's host loop, the
trainer's callbacks and NCCL do not run. Budgets exclude compilation and scoring.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from PIL import Image, ImageDraw

from benchmarks.xla import archive
from benchmarks.xla.runner import Runner
from benchmarks.xla.scorer import Scorer

TORCH_STEP = Path(__file__).parents[1] / "peers" / "step.py"
TORCH_MODES = ("eager", "default", "reduce-overhead")
TORCH_TIMEOUT_SECONDS = 150
TARGET_SPEEDUP = 2
TIMED_SECONDS = 3
GRID_WIDTH, GRID_ROWS, CAPTION_HEIGHT = 1024, 3, 14
MAX_SAMPLE_FILE_BYTES = 15 * 2**20


class Report:
    """Rewrites results.json and samples.png after each result, so that a timeout loses none."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self._rows: list[dict] = []
        self._grids: dict[str, Image.Image] = {}

    def add_row(self, **values: object) -> None:
        self._rows.append(values)
        content = {"device": jax.devices()[0].device_kind, "rows": self._rows}
        (self.directory / "results.json").write_text(json.dumps(content, indent=1), "utf-8")
        cells = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in values.items())
        print(", ".join(cells), flush=True)

    def set_grid(self, name: str, caption: str, images: np.ndarray) -> None:
        height, width = images.shape[1:3]
        column_count = max(GRID_WIDTH // width, 1)
        size = (column_count * width, CAPTION_HEIGHT + GRID_ROWS * height)
        grid = self._grids[name] = Image.new("RGB", size, "white")
        ImageDraw.Draw(grid).text((2, 1), caption, "black")
        for index, array in enumerate(images[: GRID_ROWS * column_count]):
            row, column = divmod(index, column_count)
            image = Image.fromarray(array.squeeze()).convert("RGBA")
            grid.paste(image, (column * width, CAPTION_HEIGHT + row * height), image)
        Image.fromarray(np.vstack(list(self._grids.values()))).save(self.directory / "samples.png")


def run_job(
    name: str,
    runner: Runner,
    budget: tuple[float, float],
    scorer: Scorer,
    report: Report,
    arguments: argparse.Namespace,
) -> None:
    """Train to `budget`, (steps, seconds), and score at fractions of it."""
    for fraction in arguments.fractions:
        steps, seconds = (fraction * limit for limit in budget)
        statistics = runner.train_until(np.ceil(steps), seconds)
        if statistics is None:
            continue
        values = dict(zip(runner.program.statistics, statistics.tolist(), strict=True))
        if not math.isfinite(values["discriminator_loss"]):
            report.add_row(program=name, step=runner.step, error="diverged")
            return
        metrics = scorer.compute_metrics(runner.generate_batches(arguments.count))
        timing = {"seconds": runner.seconds, "milliseconds": 1000 * runner.seconds / runner.step}
        report.add_row(program=name, step=runner.step, **timing, **metrics, **values)
        caption = f"{name}: step {runner.step}, Frechet distance {metrics['frechet']:.2f}"
        report.set_grid(name, caption, np.asarray(next(runner.generate_batches(1))))
    if arguments.save_samples:
        count = min(
            arguments.count, MAX_SAMPLE_FILE_BYTES // math.prod(runner.program.batch_shape[1:])
        )
        images = np.concatenate(list(runner.generate_batches(count)))[:count]
        np.savez(report.directory / f"{name}.npz", images=images)


def compare_with_torch(name: str, runner: Runner, report: Report) -> None:
    """Time `runner`, which should hold the `paper` preset, against PyTorch on the same device."""
    runner.train_until(math.inf, 1)  # until the clocks and the call size have settled
    step, seconds = runner.step, runner.seconds
    runner.train_until(math.inf, seconds + TIMED_SECONDS)
    milliseconds = 1000 * (runner.seconds - seconds) / (runner.step - step)
    report.add_row(program=name, milliseconds=milliseconds)
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    for mode in TORCH_MODES:
        command = [sys.executable, TORCH_STEP, "--device", device, "--mode", mode]
        try:
            output = subprocess.check_output(command, text=True, timeout=TORCH_TIMEOUT_SECONDS)
        except subprocess.SubprocessError as error:
            report.add_row(torch=mode, error=str(error))
            continue
        torch_milliseconds = float(output.split()[-1])
        speedup = torch_milliseconds / milliseconds
        report.add_row(torch=mode, milliseconds=torch_milliseconds, speedup=speedup)
        if mode == "eager":
            verdict = "met   " if speedup >= TARGET_SPEEDUP else "MISSED"
            print(f"{verdict}  {TARGET_SPEEDUP}x as fast as PyTorch: {speedup:.2f}x", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("jobs", nargs="*", metavar="PROGRAM:BUDGET")
    parser.add_argument("--out", type=Path, required=True, help="For results.json, samples.png.")
    parser.add_argument("--torch", metavar="PROGRAM", help="Time this program against PyTorch.")
    parser.add_argument("--count", type=int, default=10_000, help="Samples for each score.")
    parser.add_argument(
        "--fractions",
        type=lambda text: sorted(map(float, text.split(","))),
        default="0.0625,0.125,0.25,0.5,1",
        help="Fractions of each budget at which to score.",
    )
    parser.add_argument("--seed", type=int, default=0, help="Of the initial weights.")
    parser.add_argument(
        "--save-samples", action="store_true", help="Write PROGRAM.npz, for `ksd-tf evaluate`."
    )
    arguments = parser.parse_intermixed_args()
    jobs = {}
    for name, _, budget in (job.partition(":") for job in arguments.jobs):
        if name in jobs or not (budget in jobs or budget.removesuffix("s").isdigit()):
            parser.error(f"Expected one STEPS, SECONDSs or earlier job for {name}; got {budget!r}.")
        jobs[name] = budget
    arguments.jobs = jobs
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    directory, jobs, report = arguments.directory, arguments.jobs, Report(arguments.out)
    images, labels = map(jax.device_put, archive.load_images(directory / archive.IMAGES_FILE))

    def create_runner(name: str) -> Runner:
        path = directory / archive.PROGRAMS_DIRECTORY / f"{name}.npz"
        return Runner(*archive.load_program(path, arguments.seed), images, labels)

    start = time.perf_counter()
    with ThreadPoolExecutor() as pool:  # all compile before any is timed
        futures = {name: pool.submit(create_runner, name) for name in jobs}
        timed = arguments.torch and pool.submit(create_runner, arguments.torch)
        scorer = jobs and Scorer(directory / archive.SCORER_FILE, images)
    report.add_row(device=jax.devices()[0].device_kind, compile_seconds=time.perf_counter() - start)
    if timed:
        compare_with_torch(arguments.torch, timed.result(), report)

    durations = {}
    for name, budget in jobs.items():
        if error := futures[name].exception():
            report.add_row(program=name, error=str(error)[:1000])
            continue
        runner = futures[name].result()
        if budget in jobs:
            limits = (math.inf, durations.get(budget, 0))
        else:
            limits = (int(budget), math.inf) if budget.isdigit() else (math.inf, int(budget[:-1]))
        run_job(name, runner, limits, scorer, report, arguments)
        durations[name] = runner.seconds
    sys.exit(durations.keys() != jobs.keys())


if __name__ == "__main__":
    main()
