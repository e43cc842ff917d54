"""Whether the builtin features rank generators as ResNet-18 does.

Pass the parent directories of runs. Distances depend on the dataset, so the agreement is shown
within each as well as over all.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy import stats

from benchmarks.common import print_table_row, print_target_result
from ksd_tf.inference.trained_model import TrainedModel, load_run_dataset
from ksd_tf.metrics.distances import compute_frechet_distance
from ksd_tf.metrics.features.extractor import Extractor
from ksd_tf.runs.run import Run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", type=Path, nargs="+")
    extractors, distances_by_dataset = (
        [Extractor("builtin"), Extractor("resnet18")],
        defaultdict(list),
    )
    for directory in parser.parse_args().directories:
        for run in (Run.open(record.parent) for record in sorted(directory.rglob("run.json"))):
            real = load_run_dataset(run, None, "")[0].sample(10_000)
            fake = TrainedModel(run).samples(1000)
            pair = [
                compute_frechet_distance(*(e.extract_cached(x)["features"] for x in (real, fake)))
                for e in extractors
            ]
            distances_by_dataset[run.data.label].append(pair)
            print_table_row([run.directory, *pair])
    distances_by_dataset["all together"] = [
        pair for pairs in distances_by_dataset.values() for pair in pairs
    ]
    for label, pairs in (
        (label, pairs) for label, pairs in distances_by_dataset.items() if len(pairs) > 2
    ):
        agreement = stats.spearmanr(np.array(pairs)).statistic
        print_target_result(
            f"Spearman of 0.9 on {label}",
            f"{agreement:.2f} over {len(pairs)} generators",
            agreement >= 0.9,
        )


if __name__ == "__main__":
    main()
