"""Test the paper's claims on a labeled dataset. The same command resumes.

Each loss gets an equal search, and the winner's runs on three new seeds stand for it. Every run
sees the same number of real images, so a loss with n critic updates takes 1/n of the steps.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

import ksd_tf
from benchmarks.common import print_table_row
from ksd_tf.config.defaults import Values
from ksd_tf.config.extensions import LOSSES
from ksd_tf.inference.trained_model import TrainedModel, load_run_dataset
from ksd_tf.metrics import neighbors
from ksd_tf.metrics.diversity import compute_diversity
from ksd_tf.metrics.features.lpips import LPIPS
from ksd_tf.metrics.significance import compute_confidence_interval
from ksd_tf.reports.text import format_number
from ksd_tf.runs.format import read_record
from ksd_tf.runs.run import Run
from ksd_tf.runtime.process import load_tensorflow

COUNT, SEEDS = 1000, [1, 2, 3]
SEARCHED = ["ksd_uniform", "mmd_repulsive", "vanilla", "wasserstein"]
RATES = {
    "generator_rate": {"min": 2e-4, "max": 2e-3},
    "discriminator_rate": {"min": 4e-4, "max": 4e-3},
}
UNSEARCHED = {
    "ksd_uniform, unbounded": {"loss": "ksd_uniform", "b_l": 0, "b_u": 1e30},
    "mmd_delta": {"loss": "mmd_delta"},
    "untrained": {"loss": "ksd_uniform", "steps": 1},
}


def run_candidates(out: Path, steps: int, trials: int, common: Values) -> dict[str, list[Path]]:
    """Run every candidate, and return the result files of its seeds."""

    def list_result_files(directory: Path, name: str) -> list[Path]:
        return sorted(directory.glob(f"results/{name}-seed-*.json"))

    result_files, common = (
        {},
        common | {"preset": "cpu", "feature_discriminator": "none", "seeds": SEEDS, "count": COUNT},
    )
    for loss in SEARCHED:
        loss_steps = steps // LOSSES[loss].defaults.get("n_critic", 1)
        search = {"space": RATES, "trials": trials, "method": "random", "finalists": 1}
        budget = {"steps": loss_steps, "score_every": loss_steps // 2}
        result = ksd_tf.tune(loss=loss, out=out / loss, **common | search | budget)
        if (winner := result["finalists"][0]["name"]) != "defaults":
            result_files[f"{loss}, searched"] = list_result_files(out / loss, winner)
        result_files[loss] = list_result_files(out / loss, "defaults")
    for name, settings in UNSEARCHED.items():
        ksd_tf.compare(
            out=out / name, **common | {"steps": steps, "score_every": steps // 2} | settings
        )
        result_files[name] = list_result_files(out / name, settings["loss"])
    return result_files


def measure_run(path: Path, lpips: LPIPS) -> dict[str, float] | None:
    if (result := read_record(path))["diverged"]:
        return None
    run = Run.open(path.parents[1] / "runs" / result["run"])
    model, real = TrainedModel(run), load_run_dataset(run, None, "")[0].sample(2 * COUNT)
    fake = model.samples(COUNT // 2)
    outputs, fake_outputs = (
        model.predict_discriminator(real[:]),
        model.predict_discriminator(fake[:]),
    )
    voters = neighbors.find_nearest_neighbors(outputs[:COUNT], outputs[COUNT:])
    predicted_labels = neighbors.vote_labels(voters, real.labels[COUNT:])
    compute_norms = partial(np.linalg.norm, axis=1)
    return {
        "Fréchet distance": result["frechet"],
        "Halfway (builtin)": result["curve"][0]["frechet"],
        "LPIPS diversity": compute_diversity(lpips, fake)["mean"],
        "Length of real outputs": compute_norms(outputs).mean(),
        "Length of fake outputs": compute_norms(fake_outputs).mean(),
        "Class from nearest outputs": np.mean(predicted_labels == real.labels[:COUNT]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--out", type=Path, default=Path("runs/claims"))
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--trials", type=int, default=5)
    parser.add_argument("--features", default="resnet18")
    parser.add_argument("--lpips-heads")
    arguments = parser.parse_args()
    load_tensorflow()
    lpips, common = LPIPS(heads=arguments.lpips_heads), {"dataset": arguments.source}
    result_files = run_candidates(
        arguments.out, arguments.steps, arguments.trials, common | {"features": arguments.features}
    )
    for index, (name, paths) in enumerate(result_files.items()):
        runs = [measured for path in paths if (measured := measure_run(path, lpips))]
        keys = runs[0] if runs else []
        if index == 0:
            print_table_row(["", "Diverged", *keys])
        means = (
            format_number(*compute_confidence_interval([run[key] for run in runs])) for key in keys
        )
        print_table_row([name, len(paths) - len(runs), *means])


if __name__ == "__main__":
    main()
