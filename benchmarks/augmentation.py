"""Training on 2,000 images with and without augmentation, scored against the whole set."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.common import (
    enter_scratch_directory,
    print_table_row,
    print_target_result,
    run_command,
)

COUNT = 2000


def train_and_score(data: Path, flag: str, minutes: float) -> tuple[float, int]:
    """The Fréchet distance, and the count of flagged samples."""
    run = flag.lstrip("-")
    training = run_command(
        "train", "--dataset=small.npz", flag, "--max-minutes", minutes, "--out", run
    )
    metrics = run_command(
        "evaluate", run, "--real", data, "--features=resnet18", "--count", COUNT
    ).result
    flagged_count = len(run_command("audit", run).result["flagged"])
    print_table_row(
        [run, training.result["steps"], metrics["frechet"], metrics["recall"], flagged_count]
    )
    return metrics["frechet"], flagged_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda name: Path(name).resolve(), help="an .npz file")
    parser.add_argument("--minutes", type=float, default=15)
    options = parser.parse_args()
    with enter_scratch_directory(cold=False):
        np.savez("small.npz", images=np.load(options.data)["images"][:COUNT])
        print_table_row(["Run", "Steps", "Fréchet distance", "Recall", "Copies flagged"])
        plain, _ = train_and_score(options.data, "--no-augment", options.minutes)
        augmented, flagged_count = train_and_score(options.data, "--augment", options.minutes)
    figures = f"{1 - augmented / plain:.0%} lower, with {flagged_count} flagged"
    print_target_result(
        "30% lower with augmentation", figures, augmented <= 0.7 * plain and not flagged_count
    )


if __name__ == "__main__":
    main()
